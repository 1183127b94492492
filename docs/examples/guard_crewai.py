"""guard for CrewAI: `import guard_crewai` before any agent is built. The whole process is one session."""
from contextvars import ContextVar
from functools import partial
from uuid import uuid4

from crewai import hooks
from crewai.events import LLMCallCompletedEvent, crewai_event_bus
from guard_hook import ENDED, hook

send = partial(hook, "crewai", uuid4())
refused = ContextVar("refused", default=None)  # the reason, from one call's first hook to its second
ended = []


def before_tool(call):
    refused.set(send(tool_name=call.tool_name, tool_input=call.tool_input))
    if (refused.get() or "").startswith(ENDED):
        ended.append(True)
    return not refused.get()


def after_tool(call):
    if refused.get():
        return refused.get()  # the model reads this in place of CrewAI's fixed "blocked by hook"
    notice = send("PostToolUse", tool_name=call.tool_name, tool_response=call.tool_result)
    return notice and f"{call.tool_result}\n\n{notice}"


def on_start(run):
    if run.crew:
        ended.clear()
        send("UserPromptSubmit")


def on_end(run):
    if run.crew:
        send("Stop", last_assistant_message=str(run.output or ""))


@crewai_event_bus.on(LLMCallCompletedEvent)
def on_usage(_, event):
    used = event.usage or {}
    tokens = {"input_tokens": used.get("prompt_tokens"), "output_tokens": used.get("completion_tokens")}
    send("Usage", usage={**tokens, **used, "model": event.model})


hooks.register_before_tool_call_hook(before_tool)
hooks.register_after_tool_call_hook(after_tool)
hooks.register_before_llm_call_hook(lambda _: not ended)
hooks.register_hook(hooks.InterceptionPoint.EXECUTION_START, on_start)
hooks.register_hook(hooks.InterceptionPoint.EXECUTION_END, on_end)
