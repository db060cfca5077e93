"""Tests of the deepagents backend, including LangChain's own suite."""

import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests.integration_tests import SandboxIntegrationTests

import sandboxd
from harness import Daemon, eventually
from sandboxd import errors, v1
from sandboxd.deepagents import SandboxdBackend

# These tests of LangChain's suite contradict deepagents' own BaseSandbox, so they are expected to fail.
ABSOLUTE_PATHS_REASON = "it expects relative paths, and BaseSandbox.glob returns absolute ones"
EXPECTED_FAILURES = {
    "test_glob": ABSOLUTE_PATHS_REASON,
    "test_glob_basic_pattern": ABSOLUTE_PATHS_REASON,
    "test_glob_hidden_files_explicitly": ABSOLUTE_PATHS_REASON,
    "test_glob_with_character_class": ABSOLUTE_PATHS_REASON,
    "test_glob_with_question_mark": ABSOLUTE_PATHS_REASON,
    "test_glob_with_directories": "it expects folders too, and BaseSandbox.glob returns only files",
    "test_write_existing_file_fails": "it expects a refusal, and BaseSandbox.write overwrites",
}


class TestLangChainsOwnSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        daemon = Daemon()
        with (
            sandboxd.Client(daemon.address) as client,
            client.create_run(env={"PATH": "/usr/bin:/tmp/bin"}) as run,
        ):
            # Two of the tests run `python`, which Debian installs only as `python3`.
            run.exec("mkdir /tmp/bin && ln -s /usr/bin/python3 /tmp/bin/python").check()
            yield SandboxdBackend(run)
        daemon.close()

    @pytest.fixture(autouse=True)
    def mark_expected_failures(self, request):
        if reason := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self


def test_an_agent_writes_and_runs_a_program(run):
    calls = [
        ("write_file", {"file_path": "/workspace/a.py", "content": "print(6*7)"}),
        ("execute", {"command": "python3 a.py"}),
    ]
    turns = [
        AIMessage("", tool_calls=[{"id": name, "name": name, "args": arguments}]) for name, arguments in calls
    ]
    agent = create_deep_agent(
        ScriptedModel(messages=iter([*turns, AIMessage("done")])), backend=SandboxdBackend(run)
    )
    assert agent.invoke({"messages": ["go"]})["messages"][-2].text.startswith("42")


def test_the_model_learns_of_a_timeout_or_a_refusal_but_a_lost_run_raises(run):
    backend = SandboxdBackend(run)
    slow, refused = backend.execute("sleep 600", timeout=1), backend.execute("echo \0")
    assert (
        (slow.exit_code, refused.exit_code) == (124, 125)
        and "time" in slow.output
        and "NUL" in refused.output
    )
    assert backend.execute("echo none", timeout=0).output == "none\n"
    run.destroy()
    with pytest.raises(errors.RunNotFound):
        backend.execute("true")


async def test_a_canceled_agent_cancels_its_command(run):
    task = asyncio.create_task(SandboxdBackend(run).aexecute("sleep 600"))
    await asyncio.to_thread(eventually, run.list_calls)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert run.list_calls()[0].result.ending == v1.ENDING_CANCELED
