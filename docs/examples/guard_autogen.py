"""guard for Microsoft AutoGen: AssistantAgent(..., workbench=Guarded(workbench)); await guarded(agent.run(...))"""
import asyncio
import logging
from contextlib import suppress
from contextvars import ContextVar
from uuid import uuid4

from autogen_core import EVENT_LOGGER_NAME, CancellationToken
from autogen_core.tools import TextResultContent, ToolResult
from guard_hook import ENDED, hook

run = ContextVar("run", default=(uuid4(), lambda reason: None))  # the session, and what aborts `guarded`
streamed = ContextVar("streamed", default=None)  # the model, which the event at a stream's end does not name


def send(*event, **fields):
    return hook("autogen", run.get()[0], *event, **fields)


def failure(name, text):
    return ToolResult(name=name, result=[TextResultContent(content=text)], is_error=True)


class Guarded:
    def __init__(self, workbench):
        self.workbench = workbench

    def __getattr__(self, name):
        return getattr(self.workbench, name)

    async def call_tool(self, name, arguments=None, cancellation_token=None, call_id=None):
        """Never raises, since AutoGen would wait for the result for ever."""
        token = cancellation_token or CancellationToken()
        reason = await asyncio.to_thread(send, tool_use_id=call_id, tool_name=name, tool_input=dict(arguments or {}))
        if reason and reason.startswith(ENDED) and not token.is_cancelled():
            _, abort = run.get()
            abort(reason)
            token.cancel()  # a team's agents run in tasks of their own, but share this token
        if reason:
            return failure(name, reason)
        try:
            result = await self.workbench.call_tool(name, arguments, token, call_id)
        except (Exception, asyncio.CancelledError) as error:
            result = failure(name, repr(error))
        notice = await asyncio.to_thread(send, "PostToolUse", tool_use_id=call_id, tool_response=result.to_text())
        if notice:
            result.result.append(TextResultContent(content=notice))
        return result


async def guarded(running):
    task, reasons, result = asyncio.current_task(), [], None

    def abort(reason):
        reasons.append(reason)
        task.cancel()

    run.set((uuid4(), abort))
    send("UserPromptSubmit")
    try:
        result = await running
        return result
    except asyncio.CancelledError as error:
        error.args = reasons[:1] or error.args  # a team would drop a message given to cancel()
        raise
    finally:
        send("Stop", last_assistant_message=result and result.messages[-1].to_text())


class Usage(logging.Handler):
    def emit(self, record):
        event = getattr(record.msg, "kwargs", {})
        if "prompt_tokens" in event:
            tokens = {"input_tokens": event["prompt_tokens"], "output_tokens": event["completion_tokens"]}
            send("Usage", usage={**tokens, "model": event["response"].get("model") or streamed.get()})
            streamed.set(None)


def with_usage(create_stream):
    """OpenAI sends a stream's token counts only on request, and AssistantAgent does not ask."""

    def ask(client, *args, extra_create_args=None, **options):
        streamed.set(client._create_args.get("model"))
        default = {} if "stream_options" in client._create_args else {"stream_options": {"include_usage": True}}
        return create_stream(client, *args, extra_create_args={**default, **(extra_create_args or {})}, **options)

    return ask


with suppress(ImportError):  # the OpenAI client is an optional part of AutoGen
    from autogen_ext.models.openai import BaseOpenAIChatCompletionClient as Client

    Client.create_stream = with_usage(Client.create_stream)

logging.getLogger(EVENT_LOGGER_NAME).setLevel(logging.INFO)
logging.getLogger(EVENT_LOGGER_NAME).addHandler(Usage())
