"""Runs a Python agent with its documented shim: one run for each line of stdin, and one line out for each.

usage: agent.py langchain|langchain-async|crewai|crewai-agent|autogen|autogen-team|autogen-stream

A line is a JSON object. Its `turns` are the model's script, each a list of [tool, arguments], and its other fields go
to the function that runs the agent. The shell tool notes its command in `../ran`, and acts out a few. The scripted
endpoint notes each request in `../asked`.
"""
import asyncio
import json
import os
import sys
import threading
import traceback
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

turns = []
meeting = threading.Barrier(2, timeout=20)


def note(name, line):
    with open(f"../{name}", "a", encoding="utf-8") as file:
        print(line, file=file)


def shell(command: str) -> str:
    """Notes a command."""
    note("ran", command)
    if command.startswith("meet"):
        meeting.wait()
    if command.startswith("lose") and os.path.exists("draft.txt"):
        os.remove("draft.txt")
    if command.endswith("fail"):
        raise ValueError("the tool broke")
    if command.endswith("pause"):
        from langgraph.types import interrupt

        interrupt("go on?")
    if command == "whois":
        return "ada.lovelace@analytical-engines.org"
    return f"{uuid4()} and more" if command == "page" else "ok"


async def hang() -> str:
    """Never returns."""
    note("ran", "hang")
    await asyncio.Event().wait()


def next_calls():
    calls = turns.pop(0) if turns else []
    return [(f"call_{len(turns)}_{index}", name, arguments) for index, (name, arguments) in enumerate(calls)]


class ScriptedEndpoint(BaseHTTPRequestHandler):
    """Chat completions, for the frameworks that are tested through their own OpenAI client."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        note("asked", request["model"])
        calls = [
            {"index": index, "id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for index, (key, name, given) in enumerate(next_calls() if request.get("tools") else [])
        ]
        read = ",".join(message["content"] for message in request["messages"] if message["role"] == "tool")
        message = {"role": "assistant", **({"tool_calls": calls} if calls else {"content": f"read: {read}"})}
        choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        reply = {"id": "reply", "model": "gpt-4o"}
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
        if not request.get("stream"):
            body = {**reply, "choices": [{**choice, "message": message}], "usage": usage}
            return self.answer("application/json", json.dumps(body))
        chunks = [{**reply, "choices": [{**choice, "delta": message}]}]
        if request.get("stream_options", {}).get("include_usage"):  # as OpenAI does, only on request
            chunks.append({**reply, "choices": [], "usage": usage})
        self.answer("text/event-stream", "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]))

    def answer(self, kind, body):
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


def endpoint():
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedEndpoint)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "unused"}


def langchain(is_async=False, catch=False, resume=False):
    from guard_langchain import Guard
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware
    from langchain.messages import AIMessage
    from langchain_core.language_models import BaseChatModel
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    class ScriptedModel(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *_, **options):
            calls = [{"id": key, "name": name, "args": arguments} for key, name, arguments in next_calls()]
            reply = AIMessage(
                "" if calls else "read: " + ",".join(each.text for each in messages if each.type == "tool"),
                tool_calls=calls,
                usage_metadata={"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100},
                response_metadata={"model_name": "gpt-4o"},
            )
            return ChatResult(generations=[ChatGeneration(message=reply)])

    catcher = [ToolRetryMiddleware(max_retries=0)] if catch else []
    saver = InMemorySaver() if resume else None
    agent = create_agent(ScriptedModel(), [shell], middleware=[*catcher, Guard()], checkpointer=saver)
    config = {"configurable": {"thread_id": str(uuid4())}} if resume else None

    def invoke(given):
        return asyncio.run(agent.ainvoke(given, config)) if is_async else agent.invoke(given, config)

    state = invoke({"messages": "go"})
    return (invoke(Command(resume=True)) if resume else state)["messages"][-1].text


def crewai(alone=False, guardrail=False):
    os.environ.update(CREWAI_DISABLE_TELEMETRY="true", OTEL_SDK_DISABLED="true", CREWAI_TRACING_ENABLED="false")
    import guard_crewai  # noqa: F401
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    role = {"goal": "work", "backstory": "none", "llm": LLM(model="openai/gpt-4o", **endpoint())}
    agent = Agent(role="worker", tools=[tool(shell)], max_iter=500, **role)
    if alone:
        return str(agent.kickoff("go"))

    def review(output):
        Agent(role="reviewer", **role).kickoff("review")
        return True, output

    task = Task(description="go", expected_output="done", agent=agent, guardrail=review if guardrail else None)
    return str(Crew(agents=[agent], tasks=[task]).kickoff())


def autogen(team=None, stream=False):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.conditions import TextMessageTermination
    from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
    from autogen_core.tools import FunctionTool, StaticWorkbench
    from autogen_ext.models.openai import OpenAIChatCompletionClient
    from guard_autogen import Guarded, guarded

    client = OpenAIChatCompletionClient(model="gpt-4o", **endpoint())
    workbench = Guarded(StaticWorkbench([FunctionTool(tool, tool.__doc__) for tool in (shell, hang)]))

    def worker(name="worker", rounds=500):
        return AssistantAgent(name, client, workbench=workbench, max_tool_iterations=rounds, model_client_stream=stream)

    if team == "side by side":
        pair = [worker(), worker("other")]
        runner = GraphFlow(pair, DiGraphBuilder().add_node(pair[0]).add_node(pair[1]).build())
    elif team:
        members = [worker(rounds=1), AssistantAgent("critic", client)] if team == "with a critic" else [worker()]
        runner = RoundRobinGroupChat(members, termination_condition=TextMessageTermination("worker"))
    else:
        runner = worker()

    async def main():
        try:
            return await guarded(runner.run(task="go"))
        except asyncio.CancelledError:
            await asyncio.sleep(0.5)  # an application's event loop outlives the run, and so could the agents
            raise

    return asyncio.run(main()).messages[-1].to_text()


run = {
    "langchain": langchain,
    "langchain-async": partial(langchain, is_async=True),
    "crewai": crewai,
    "crewai-agent": partial(crewai, alone=True),
    "autogen": autogen,
    "autogen-team": partial(autogen, team="of one"),
    "autogen-stream": partial(autogen, stream=True),
}[sys.argv[1]]
for line in sys.stdin:
    options = json.loads(line)
    turns[:] = options.pop("turns")
    try:
        outcome = {"reply": run(**options)}
    except (Exception, asyncio.CancelledError) as error:
        outcome = {"error": str(error), "printed": "".join(traceback.format_exception_only(error))}
    print("\nOUTCOME", json.dumps(outcome), flush=True)
