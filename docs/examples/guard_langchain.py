"""guard for LangChain, sync and async: create_agent(model, tools, middleware=[Guard()])"""
import asyncio

from guard_hook import ENDED, hook
from langchain.agents.middleware import AgentMiddleware
from langchain.messages import ToolMessage
from langgraph.config import get_config


def send(state, *event, **fields):
    session = get_config()["configurable"].get("thread_id") or state["messages"][0].id
    return hook("langchain", session, *event, **fields)


def refusal(request):
    call = request.tool_call
    reason = send(request.state, tool_use_id=call["id"], tool_name=call["name"], tool_input=call["args"])
    if reason and reason.startswith(ENDED):
        send(request.state, "Stop")
        raise RuntimeError(reason)
    return reason and ToolMessage(reason, tool_call_id=call["id"], name=call["name"], status="error")


def report(request, result):
    """Reports a result, and adds to it what guard has to tell the model."""
    output = getattr(result, "content", result)
    notice = send(request.state, "PostToolUse", tool_use_id=request.tool_call["id"], tool_response=output)
    if notice and isinstance(result, ToolMessage):
        result.content = f"{output}\n\n{notice}" if isinstance(output, str) else [*output, notice]
    return result


class Guard(AgentMiddleware):
    def before_agent(self, state, runtime):
        send(state, "UserPromptSubmit")

    def after_agent(self, state, runtime):
        send(state, "Stop", last_assistant_message=state["messages"][-1].text)

    def after_model(self, state, runtime):
        reply = state["messages"][-1]
        usage = getattr(reply, "usage_metadata", None) or {}
        send(state, "Usage", usage={**usage, "model": reply.response_metadata.get("model_name")})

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
