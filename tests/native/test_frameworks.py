"""Each example, with its framework's released package, a scripted model and the real gateway."""

import contextlib
import json
import socket
import subprocess
import urllib.request
from unittest import mock

import pytest

from fleetspec.scheduler.actions import tools
from tests.support import frameworks
from tests.support.command import CHECKOUT
from tests.support.ingress import free_port
from tests.support.services import script
from tests.support.waiting import eventually

NAMES = ["langgraph", "crewai", "autogen", "agent_framework", "openhands"]
# These resume a turn that their process died in.
RESUMING = ["langgraph", "openhands"]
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
    def __init__(self, site, name):
        self.site, self.name, self.data = site, name, site.root / "data"
        for directory in ("data", "holds", "callbacks"):
            (site.root / directory).mkdir()

    @contextlib.contextmanager
    def running(self):
        self.port, root = free_port(), self.site.root
        paths = (CHECKOUT / "src", CHECKOUT / "examples", frameworks.packages(self.name))
        env = NO_TELEMETRY | {
            "PYTHONPATH": ":".join(map(str, paths)),
            "PYTHONPYCACHEPREFIX": str(frameworks.packages("bytecode")),
            "FLEETSPEC_GATEWAY_URL": f"{self.site.url}/-",
            "FLEETSPEC_SERVICE_MODEL_URL": f"{self.site.url}/model",
            "HOST": "127.0.0.1",
            "PORT": str(self.port),
            "PATH": "/usr/bin:/bin",
            **dict.fromkeys(["DATA", "HOME", "CREWAI_STORAGE_DIR"], str(self.data)),
        }
        command = [frameworks.python(), "-c", START, root, f"with_{self.name}"]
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
        url = f"http://127.0.0.1:{self.port}/"
        with urllib.request.urlopen(url, script(*steps).encode(), 120) as reply:
            return reply.read().decode()

    def hook(self, name):
        (path,) = self.site.root.glob("callbacks/*")
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(path))
            line.sendall(f"{name}\n".encode())
            return line.recv(1000).decode().strip()

    @property
    def last_prompt(self):
        return json.dumps(self.site.service.bodies("/v1/chat/completions")[-1]["messages"])


@pytest.mark.parametrize("name", NAMES)
def test_it_gates_stays_awake_saves_and_reconciles(gate, name):
    example = Example(gate, name)
    with example.running():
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


@pytest.mark.parametrize("name", [name for name in NAMES if name != "crewai"])
def test_a_new_process_has_the_conversation_and_repeats_no_tool(gate, name):
    example = Example(gate, name)
    with example.running():
        example.ask(write("first"))
        # Its tool blocks on this, and the process dies in it.
        subprocess.run(["mkfifo", example.data / "stuck"], check=True)
        gate.pool.submit(example.ask, write("stuck"))
        gate.awaiting("dispatching")
        # microsoft/autogen 7043: the host labels a capture that is refused so as crash-consistent.
        eventually(lambda: (gate.root / "open_calls").read_text() == "0")
        assert "no safe point" in example.hook("quiesce")
    (example.data / "stuck").unlink()
    with example.running():
        example.ask()
        assert "wrote first" in example.last_prompt
        assert ("may or may not have happened" in example.last_prompt) == (name in RESUMING)
        assert example.hook("quiesce") == "ok"
    assert not (example.data / "stuck").exists()
