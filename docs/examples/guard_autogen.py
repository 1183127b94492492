"""guard for Microsoft AutoGen: AssistantAgent(..., workbench=Guarded(workbench)); await guarded(agent.run(...))"""
import asyncio
import logging
from contextvars import ContextVar
from uuid import uuid4

from autogen_core import EVENT_LOGGER_NAME
from autogen_core.tools import TextResultContent, ToolResult
from guard_hook import ENDED, hook

run = ContextVar("run", default=(uuid4(), None))  # the session, and the task that awaits the run


def send(*event, **fields):
    return hook("autogen", run.get()[0], *event, **fields)


class Guarded:
    def __init__(self, workbench):
        self.workbench = workbench

    def __getattr__(self, name):
        return getattr(self.workbench, name)

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        reason = await asyncio.to_thread(send, tool_use_id=call_id, tool_name=name, tool_input=dict(arguments or {}))
        if reason and reason.startswith(ENDED) and run.get()[1]:
            run.get()[1].cancel(reason)  # raising here would hang the run
        if reason:
            return ToolResult(name=name, result=[TextResultContent(content=reason)], is_error=True)
        result = None
        try:
            result = await self.workbench.call_tool(name, arguments, cancellation_token, call_id)
        finally:
            output = result and result.to_text()
            notice = await asyncio.to_thread(send, "PostToolUse", tool_use_id=call_id, tool_response=output)
        if notice:
            result.result.append(TextResultContent(content=notice))
        return result


async def guarded(running):
    run.set((uuid4(), asyncio.current_task()))
    send("UserPromptSubmit")
    result = None
    try:
        result = await running
        return result
    finally:
        send("Stop", last_assistant_message=result and result.messages[-1].to_text())


class Usage(logging.Handler):
    def emit(self, record):
        event = getattr(record.msg, "kwargs", {})
        if "prompt_tokens" in event:
            tokens = {"input_tokens": event["prompt_tokens"], "output_tokens": event["completion_tokens"]}
            send("Usage", usage={**tokens, "model": event["response"].get("model")})


logging.getLogger(EVENT_LOGGER_NAME).setLevel(logging.INFO)
logging.getLogger(EVENT_LOGGER_NAME).addHandler(Usage())
