"""Runs guard's hook. The three Python shims import this."""
import json
import os
import subprocess

ENDED = "GUARD BLOCKED: [watchdog]"  # starts the reason once the watchdog has aborted the run


def hook(agent, session, *event, **fields):
    """Asks about a tool call, and returns the reason if guard refuses or cannot be run.

    Or reports an event, and returns what guard has to tell the model: a loss, or a warning of the watchdog's.
    """
    try:
        payload = json.dumps({"session_id": str(session), "cwd": os.getcwd(), **fields}, default=str)
        command = [os.path.expanduser("~/.guard/bin/hook"), agent, *event]
        done = subprocess.run(command, input=payload, capture_output=True, encoding="utf-8", timeout=30)
    except Exception as error:  # CrewAI would run the tool if this raised, and AutoGen would hang
        return None if event else f"GUARD BLOCKED: {error}"
    if event:
        return done.stderr.strip() or None
    return (done.stderr.strip() or "GUARD BLOCKED: the hook failed") if done.returncode else None
