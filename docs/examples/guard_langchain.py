"""guard for LangChain, sync and async: create_agent(model, tools, middleware=[Guard()])"""
import asyncio

from guard_hook import ENDED, hook
from langchain.agents.middleware import AgentMiddleware
from langchain.messages import ToolMessage
from langgraph.config import get_config

untold = {}  # by session: what guard said of calls that left no message to add it to


def session(state):
    return get_config()["configurable"].get("thread_id") or state["messages"][0].id


def send(state, *event, **fields):
    return hook("langchain", session(state), *event, **fields)


def refusal(request):
    call = request.tool_call
    reason = send(request.state, tool_use_id=call["id"], tool_name=call["name"], tool_input=call["args"])
    if reason and reason.startswith(ENDED):
        send(request.state, "Stop")
        raise RuntimeError(reason)
    return reason and ToolMessage(reason, tool_call_id=call["id"], name=call["name"], status="error")


def append(message, notice):
    content = message.content
    message.content = f"{content}\n\n{notice}" if isinstance(content, str) else [*content, notice]


def report(request, result):
    """Reports a result or an error, and adds to it what guard has to tell the model."""
    output = getattr(result, "content", result)
    notice = send(request.state, "PostToolUse", tool_use_id=request.tool_call["id"], tool_response=output)
    if notice and isinstance(result, ToolMessage):
        append(result, notice)
    elif notice:
        untold.setdefault(session(request.state), []).append(notice)
        if isinstance(result, Exception):  # it may end the run. This is add_note, which Python 3.10 lacks.
            vars(result).setdefault("__notes__", []).append(notice)
    return result


def catch_up(request):
    """Adds what the model has not been told to the latest tool result, if the run got past the error."""
    if results := [message for message in request.messages if isinstance(message, ToolMessage)]:
        for notice in untold.pop(session(request.state), []):
            append(results[-1], notice)
    return request


class Guard(AgentMiddleware):
    def before_agent(self, state, runtime):
        send(state, "UserPromptSubmit")

    def after_agent(self, state, runtime):
        send(state, "Stop", last_assistant_message=state["messages"][-1].text)

    def after_model(self, state, runtime):
        reply = state["messages"][-1]
        usage = getattr(reply, "usage_metadata", None) or {}
        send(state, "Usage", usage={**usage, "model": reply.response_metadata.get("model_name")})

    def wrap_model_call(self, request, handler):
        return handler(catch_up(request))

    async def awrap_model_call(self, request, handler):
        return await handler(catch_up(request))

    def wrap_tool_call(self, request, handler):
        if refused := refusal(request):
            return refused
        try:
            result = handler(request)
        except Exception as error:
            report(request, error)
            raise
        return report(request, result)

    async def awrap_tool_call(self, request, handler):
        if refused := await asyncio.to_thread(refusal, request):
            return refused
        try:
            result = await handler(request)
        except Exception as error:
            await asyncio.to_thread(report, request, error)
            raise
        return await asyncio.to_thread(report, request, result)
