"""Runs a Python agent with its documented shim: one script for each line of stdin, and one line out for each.

usage: agent.py langchain|langchain-async|crewai|autogen

A script is a JSON list of turns, each a list of [tool, arguments]. The one tool notes its command in `../ran`, and acts
out a few.
"""
import asyncio
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

turns = []


def shell(command: str) -> str:
    """Notes a command."""
    with open("../ran", "a", encoding="utf-8") as file:
        print(command, file=file)
    if command == "fail":
        raise ValueError("the tool broke")
    if command == "lose":
        os.remove("draft.txt")
    return f"{uuid4()} and more" if command == "page" else "ok"


def next_calls():
    calls = turns.pop(0) if turns else []
    return [(f"call_{len(turns)}_{index}", name, arguments) for index, (name, arguments) in enumerate(calls)]


class ScriptedEndpoint(BaseHTTPRequestHandler):
    """Chat completions, for the frameworks that are tested through their own OpenAI client."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        calls = [
            {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for key, name, arguments in next_calls()
        ]
        read = ",".join(message["content"] for message in messages if message["role"] == "tool")
        message = {"role": "assistant", **({"tool_calls": calls} if calls else {"content": f"read: {read}"})}
        choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop", "message": message}
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": "reply", "model": "gpt-4o", "choices": [choice], "usage": usage}).encode())


def endpoint():
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedEndpoint)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "unused"}


def langchain_agent():
    from guard_langchain import Guard
    from langchain.agents import create_agent
    from langchain.messages import AIMessage
    from langchain_core.language_models import BaseChatModel
    from langchain_core.outputs import ChatGeneration, ChatResult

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

    return create_agent(ScriptedModel(), [shell], middleware=[Guard()])


def langchain():
    return langchain_agent().invoke({"messages": "go"})["messages"][-1].text


def langchain_async():
    return asyncio.run(langchain_agent().ainvoke({"messages": "go"}))["messages"][-1].text


def crewai():
    os.environ.update(CREWAI_DISABLE_TELEMETRY="true", OTEL_SDK_DISABLED="true", CREWAI_TRACING_ENABLED="false")
    import guard_crewai  # noqa: F401
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    llm = LLM(model="openai/gpt-4o", **endpoint())
    agent = Agent(role="worker", goal="work", backstory="none", llm=llm, tools=[tool(shell)], max_iter=500)
    return str(Crew(agents=[agent], tasks=[Task(description="go", expected_output="done", agent=agent)]).kickoff())


def autogen():
    from autogen_agentchat.agents import AssistantAgent
    from autogen_core.tools import FunctionTool, StaticWorkbench
    from autogen_ext.models.openai import OpenAIChatCompletionClient
    from guard_autogen import Guarded, guarded

    client = OpenAIChatCompletionClient(model="gpt-4o", **endpoint())
    workbench = Guarded(StaticWorkbench([FunctionTool(shell, shell.__doc__)]))
    agent = AssistantAgent("worker", client, workbench=workbench, max_tool_iterations=500)
    return asyncio.run(guarded(agent.run(task="go"))).messages[-1].to_text()


run = {"langchain": langchain, "langchain-async": langchain_async, "crewai": crewai, "autogen": autogen}[sys.argv[1]]
for line in sys.stdin:
    turns[:] = json.loads(line)
    try:
        outcome = {"reply": run()}
    except (Exception, asyncio.CancelledError) as error:
        outcome = {"error": str(error)}
    print("\nOUTCOME", json.dumps(outcome), flush=True)
