"""guard for CrewAI: `import guard_crewai` before any agent is built. The whole process is one session."""
from contextvars import ContextVar
from functools import partial
from uuid import uuid4

from crewai import hooks
from crewai.events import LLMCallCompletedEvent, crewai_event_bus
from crewai.execution import get_execution_uuid
from guard_hook import ENDED, hook

send = partial(hook, "crewai", uuid4())
# A call's id, and the reason if it is refused, from its first hook to its second. Calls may run at once.
current = ContextVar("current", default=(None, None))
outermost = {}  # what began each execution: the crews, flows and agents inside it are part of the same run
ended = []


def before_tool(call):
    call_id = uuid4()
    reason = send(tool_use_id=call_id, tool_name=call.tool_name, tool_input=call.tool_input)
    current.set((call_id, reason))
    if reason and reason.startswith(ENDED):
        ended.append(True)
    return not reason


def after_tool(call):
    call_id, reason = current.get()
    current.set((None, None))  # a call that another hook blocks comes here without passing before_tool
    if reason:
        return reason  # the model reads this in place of CrewAI's fixed "blocked by hook"
    notice = send("PostToolUse", tool_use_id=call_id, tool_name=call.tool_name, tool_response=call.tool_result)
    return notice and f"{call.tool_result}\n\n{notice}"


def on_start(run):
    if get_execution_uuid() not in outermost:
        outermost[get_execution_uuid()] = run.crew or run.flow  # Agent.kickoff() runs as a flow
        ended.clear()
        send("UserPromptSubmit")


def on_end(run):
    if outermost.get(get_execution_uuid()) is (run.crew or run.flow):
        del outermost[get_execution_uuid()]
        answer = run.flow and getattr(run.flow.state, "current_answer", None)  # an agent's flow returns only a status
        send("Stop", last_assistant_message=str(getattr(answer, "output", run.output) or ""))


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
