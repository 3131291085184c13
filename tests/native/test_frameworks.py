"""Each example, with its framework's released package, a scripted model and the real gateway."""

import contextlib
import json
import socket
import subprocess
import urllib.request
from unittest import mock

import pytest

from fleetspec.scheduler.actions import tools
from tests.support import frameworks, stores
from tests.support.command import CHECKOUT
from tests.support.ports import free_port
from tests.support.services import script
from tests.support.waiting import eventually

NAMES = ["langgraph", "crewai", "autogen", "agent_framework", "openhands"]
START = """
import runpy, sys
from fleetspec.guest import sdk
from fleetspec.guest.adapters import turns
sdk.DIRECTORY, turns.SAFE_POINT_SECONDS = sys.argv[1], 1
runpy.run_module(sys.argv[2])
"""
NO_TELEMETRY = {
    **dict.fromkeys(["CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_TRACKING"], "true"),
    **dict.fromkeys(["CREWAI_DISABLE_VERSION_CHECK", "OTEL_SDK_DISABLED"], "true"),
    **dict.fromkeys(["CREWAI_TRACING_ENABLED", "ENABLE_INSTRUMENTATION"], "false"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    # Whatever else a framework might call ends on loopback.
    **dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:1"),
    "no_proxy": "127.0.0.1",
}


def write(name):
    return "write_file", {"name": name, "text": "text"}


class Example:
    def __init__(self, site, name, module="with_{}", **env):
        self.site, self.name, self.data = site, name, site.root / "data"
        self.module, self.env = module.format(name), env
        for directory in ("data", "holds", "callbacks"):
            (site.root / directory).mkdir()

    @contextlib.contextmanager
    def running(self):
        self.port, root = free_port(), self.site.root
        ours = (CHECKOUT / path for path in ("src", "examples", "tests/native/agents"))
        paths = (*ours, frameworks.packages(self.name))
        env = NO_TELEMETRY | {
            **self.env,
            "PYTHONPATH": ":".join(map(str, paths)),
            "PYTHONPYCACHEPREFIX": str(frameworks.packages("bytecode")),
            "FLEETSPEC_GATEWAY_URL": f"{self.site.url}/-",
            "FLEETSPEC_SERVICE_MODEL_URL": f"{self.site.url}/model",
            "HOST": "127.0.0.1",
            "PORT": str(self.port),
            "PATH": "/usr/bin:/bin",
            **dict.fromkeys(["DATA", "HOME", "CREWAI_STORAGE_DIR"], str(self.data)),
        }
        command = [frameworks.python(), "-c", START, root, self.module]
        with subprocess.Popen(command, env=env, cwd=root, stdin=subprocess.DEVNULL) as process:
            try:
                eventually(lambda: process.poll() is not None or self._listens(), 240)
                yield
            finally:
                process.kill()
        for stale in (*root.glob("holds/*"), *root.glob("callbacks/*")):
            stale.unlink()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def ask(self, *steps):
        return self.say(script(*steps))

    def say(self, text):
        url = f"http://127.0.0.1:{self.port}/"
        with urllib.request.urlopen(url, text.encode(), 120) as reply:
            return reply.read().decode()

    def hook(self, name):
        (path,) = self.site.root.glob("callbacks/*")
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(path))
            line.sendall(f"{name}\n".encode())
            return line.recv(1000).decode().strip()

    @property
    def prompts(self):
        bodies = self.site.service.bodies("/v1/chat/completions")
        return [json.dumps(body["messages"]) for body in bodies]

    @property
    def last_prompt(self):
        return self.prompts[-1]


def check_that_it_gates_stays_awake_and_reconciles(gate, example):
    turn = gate.pool.submit(example.ask, write("first"), ("delete_file", {"name": "first"}))
    gate.awaiting()
    assert len(list(gate.root.glob("holds/work-*"))) == 1
    gate.decide("reject", "--reason", "keep it")
    assert "wrote first" in turn.result(120) and "keep it" in turn.result()
    assert (example.data / "first").exists() and not list(gate.root.glob("holds/*"))
    assert [(a.what, a.tier, a.state) for a in gate.actions()] == [
        ("write_file", "medium", "done"),
        ("delete_file", "critical", "rejected"),
    ]
    with gate.undoing():
        example.ask(write("undone"))
    example.ask()
    assert "You were restored" in example.last_prompt

    # The gate cannot take this call, so the tool does not run.
    with mock.patch.object(tools, "_begin", side_effect=RuntimeError("a planted fault")):
        assert "the gateway failed" in example.ask(write("ungated"))
    assert not (example.data / "ungated").exists()


def case(name, *more):
    """OpenHands is by far the slowest to import."""
    return pytest.param(name, *more, marks=[pytest.mark.full] * (name == "openhands"))


@pytest.mark.parametrize(
    ("name", "module"), [*(case(name, "with_{}") for name in NAMES), ("autogen", "{}_cases")]
)
def test_it_gates_and_a_new_process_finishes_the_turn_and_repeats_no_tool(gate, name, module):
    """One process serves both halves, since a framework takes seconds to import."""
    example = Example(gate, name, module)
    with example.running():
        if module == "with_{}":
            check_that_it_gates_stays_awake_and_reconciles(gate, example)
        else:
            example.ask(write("first"))
        earlier = len(gate.actions())
        # The tool blocks on this pipe, and the process is killed while it does.
        subprocess.run(["mkfifo", example.data / "stuck"], check=True)
        refused = ("delete_file", {"name": "first"})
        gate.pool.submit(example.ask, write("before"), refused, write("stuck"), write("after"))
        gate.decide("reject", "--reason", "keep it")
        gate.awaiting("dispatching")
        # microsoft/autogen 7043: the host labels a capture that is refused so as crash-consistent.
        eventually(lambda: (gate.root / "open_calls").read_text() == "0")
        assert "no safe point" in example.hook("quiesce")
    for note in ("before", "stuck"):
        (example.data / note).unlink()
    asked = len(example.prompts)
    with example.running():
        example.ask()
        # The model is asked for the fourth step, the turn's answer and the new turn's answer.
        resumed, _, _ = example.prompts[asked:]
        for told in ("wrote before", "keep it", "may or may not have happened"):
            assert told in resumed
        assert name == "crewai" or "wrote first" in example.last_prompt  # a crew has no history
        example.ask()
        assert len(example.prompts) == asked + 4
        assert example.hook("quiesce") == "ok"
    notes = ("first", "before", "stuck", "after")
    assert [note for note in notes if (example.data / note).exists()] == ["first", "after"]
    assert len(gate.actions()) == earlier + 4


@pytest.mark.parametrize("name", ["langgraph", "autogen", "agent_framework"])
def test_a_cancelled_turn_withdraws_its_action_and_is_not_resumed(gate, name):
    example = Example(gate, name, "{}_cases")
    with example.running():
        turn = gate.pool.submit(example.ask, ("delete_file", {"name": "note"}))
        gate.awaiting()
        (example.data / "cancel").touch()
        assert turn.result(60) == "cancelled"
        gate.awaiting("withdrawn")
        example.ask()
        assert [action.state for action in gate.actions()] == ["withdrawn"]
        assert name != "langgraph" or "the turn was cancelled" in example.last_prompt


def test_an_agent_framework_tool_takes_a_date_a_uuid_and_an_enum(gate):
    example = Example(gate, "agent_framework", "{}_cases")
    arguments = {"day": "2030-01-02", "order": f"{7:032}", "colour": "red"}
    with example.running():
        assert example.ask(("write_file", arguments)) == "2030 7 RED"


def test_a_langgraph_interrupt_pauses_its_tool_and_repeats_no_other(gate):
    example = Example(gate, "langgraph", "{}_cases")
    question = ("write_file", {"name": "note", "text": ""})
    with example.running():
        assert example.ask(question) == "which text?"
        assert example.say("one") == "wrote one | wrote x"
        assert example.ask(question) == "which text?"
    with example.running():
        assert example.say("two") == "wrote two | wrote x"
    assert [(example.data / name).read_text() for name in ("note", "sibling")] == ["onetwo", "xx"]
    assert {action.state for action in gate.actions()} == {"done"}


def test_the_postgres_checkpointer_outlives_its_connection(gate):
    with stores.Postgres() as server:
        example = Example(gate, "langgraph", FLEETSPEC_MEMORY_URL=server.superuser_url)
        with example.running():
            example.ask(write("first"))
            assert int(server.sql("SELECT count(*) FROM checkpoints"))
            server.kill()
            server.start()
            assert example.ask(write("second")) == "wrote second"
            assert "wrote first" in example.last_prompt


@pytest.mark.parametrize(
    ("name", "more"), [case("openhands", {"name": "task"}), ("agent_framework", {})]
)
def test_a_sub_agent_passes_the_gate(gate, name, more):
    example = Example(gate, name, "{}_cases")
    (example.data / "note").touch()
    task = {"text": script(("delete_file", {"name": "note"})), **more}
    # The escape keeps the scripted model from taking the sub-agent's script for its parent's.
    prompt = script(("search", task)).replace('"SCRIPT', '"\\u0053CRIPT')
    with example.running():
        turn = gate.pool.submit(example.say, prompt)
        gate.decide("reject", "--reason", "keep it")
        assert "keep it" in turn.result(120)
    assert (example.data / "note").exists()
    assert [action.what for action in gate.actions()] == ["delete_file"]
