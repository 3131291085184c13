"""The supervisor with real agent processes. Only the guest's mounts and cgroup are left out."""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from fleetspec.guest import (
    connections,
    filesystem,
    identity,
    image,
    main_process,
    processes,
    readiness,
    supervisor,
    trimming,
)
from fleetspec.scheduler.lifecycle import old_supervisors
from tests.support.ports import free_port
from tests.support.waiting import eventually

AGENT = """
import json, os, random, signal, ssl, sys, types
from http.server import BaseHTTPRequestHandler, HTTPServer
from fleetspec.guest import sdk

sdk.DIRECTORY = os.getcwd()
sdk._listen_for_reseed()
events = []
sys.modules["numpy.random"] = types.SimpleNamespace(seed=lambda: events.append("numpy"))
random.seed(1)

def end(number, frame):
    with open("flushed", "w") as file:
        file.write(str(number))
    os._exit(0)

signal.signal(signal.SIGTERM, signal.SIG_IGN if "deaf" in sys.argv else end)
signal.signal(signal.SIGQUIT, end)
if "callback" in sys.argv:
    sdk.after_restore(lambda: events.append(sdk.reason()))
if "adapter" in sys.argv:
    from fleetspec.guest.adapters.turns import Turns
    Turns()
sdk.verify(lambda: events.append("verify"))

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        state = {"pid": os.getpid(), "events": events, "drawn": random.random()}
        self.wfile.write(json.dumps(state).encode())

HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


class Guest:
    def __init__(self, shared, monkeypatch):
        self.shared, self.generation, self.started, self._patch = shared, 0, [], monkeypatch.setattr
        for name in ("holds", "callbacks", "generators", "secrets"):
            (shared / name).mkdir()
            self._patch(supervisor, f"_{name.upper()}", shared / name)
        (shared / "agent.py").write_text(AGENT)
        self._patch(identity, "SHARED", shared)
        self._patch(supervisor, "_ADDRESS", "127.0.0.1")
        left_out = {
            identity: ("set_clock", "reseed", "point_at_resolver"),
            filesystem: ("mount_root", "is_full"),
            processes: ("thaw",),
            connections: ("reset_outside",),
            trimming.Trimmer: ("start",),
        }
        for module, names in left_out.items():
            for name in names:
                self._patch(module, name, lambda *_: None)
        for name in ("spawn_main", "spawn_command", "members", "kill_all"):
            self._patch(processes, name, getattr(self, name))
        self._patch(processes, "kill_main", self.kill_all)
        self.port = free_port()
        self.declared_port = None
        self.supervisor = supervisor.Supervisor()

    def spawn_command(self, program, beside):
        return self.spawn_main(program, subprocess.PIPE)

    def spawn_main(self, program, stderr=subprocess.STDOUT):
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "start_new_session": True}
        self.started.append(
            subprocess.Popen(program.command, env=program.env, cwd=self.shared, **options)
        )
        return self.started[-1]

    def members(self):
        sessions = {str(process.pid) for process in self.started}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
                if session in sessions and state != "Z":
                    yield int(stat.parent.name)

    def kill_all(self):
        for pid in self.members():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def call(self, op, **args):
        return self.supervisor.carry_out({"generation": self.generation, "op": op, "args": args})

    def prepare(self, *words, command=None, **settings):
        command = command or [sys.executable, "agent.py", *words]
        program = image.Program(command, {"PORT": str(self.port)}, "/", image.User(), **settings)
        self._patch(image, "program", lambda _: program)
        boot = {"image": "", "env": {}, "port": self.declared_port or self.port}
        self.call("prepare", boot=boot, persist=None, identity=None)

    def hand_over(self, reason, **secrets):
        self.generation += 1
        encoded = {name: base64.b64encode(value.encode()) for name, value in secrets.items()}
        names = {"instance": "a/b", "instance_id": "1", "token": "t", "reason": reason}
        self.call("handover", now=0, entropy="", secrets=encoded, **names)

    def release(self, **hooks):
        released = self.call("release", hooks=hooks, health=None)
        assert released["failure"] is None
        return released

    def start(self, *words, secrets=None, **settings):
        self.hand_over("start", **secrets or {})
        self.prepare(*words, **settings)
        assert self.release()["stale"] == []

    def ask(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/") as reply:
            return json.load(reply)


@pytest.fixture
def guest(monkeypatch):
    shared = Path(tempfile.mkdtemp())  # a socket's path must be short
    guest = Guest(shared, monkeypatch)
    yield guest
    guest.call("stop", seconds=0)
    guest.kill_all()
    shutil.rmtree(shared)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGQUIT])
def test_a_stop_sends_the_images_signal_and_is_no_crash(guest, number):
    guest.start(stop_signal=number)
    assert guest.call("stop", seconds=60) == {"in_time": True}
    assert (guest.shared / "flushed").read_text() == str(int(number))
    assert guest.release()["exits"] == []
    assert guest.ask()["events"] == ["verify"]


def test_the_signal_reaches_a_program_that_a_shell_wraps(guest):
    guest.start(command=["sh", "-c", f"{sys.executable} agent.py; true"])
    assert guest.call("stop", seconds=60) == {"in_time": True}
    assert (guest.shared / "flushed").exists()


def test_an_agent_that_ignores_the_signal_is_killed(guest):
    guest.start("deaf")
    assert guest.call("stop", seconds=0.2) == {"in_time": False}
    eventually(lambda: not list(guest.members()))


@pytest.mark.parametrize("shell", [["sh"], ["busybox", "sh"]], ids=["image", "supervisor"])
def test_the_script_for_old_supervisors_signals_the_agent_and_waits(tmp_path, shell):
    """The script signals its siblings, so it gets a parent that has no other children."""
    parent = """
import ctypes, os, subprocess, sys, threading
ctypes.CDLL(None).prctl(36, 1)  # reap orphans, as the guest's first process does
inner = "trap 'sleep 0.3; echo flushed > state; exit' TERM; echo up; while :; do sleep 0.1; done"
agent = subprocess.Popen(
    ["sh", "-c", 'sh -c "$0"; true', inner], stdout=subprocess.PIPE, start_new_session=True
)
agent.stdout.readline()
script = subprocess.Popen(sys.argv[1:], start_new_session=True)
while (ended := os.wait())[0] != script.pid:
    pass
print(ended[1], open("state").read())
"""
    command = [sys.executable, "-c", parent, *shell, "-c", old_supervisors.STOP_SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["0", "flushed"], done.stderr


def test_a_crash_is_announced_and_reported_once_after_verify(guest):
    guest.start()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        guest.supervisor.channel._connection = theirs
        pid = guest.ask()["pid"]
        os.kill(pid, signal.SIGKILL)
        ours.settimeout(60)
        assert json.loads(ours.recv(999))["id"] == "attention"
    assert guest.release()["exits"] == [{"status": -9, "out_of_memory": False}]
    state = guest.ask()
    assert (state["pid"] != pid, state["events"]) == (True, ["verify"])
    assert len(guest.release()["exits"]) == 1 and guest.supervisor._crashes.needs_attention()
    guest.call("acknowledge")
    assert guest.release()["exits"] == []


def test_an_agent_that_cannot_start_is_crash_looping_until_it_stays_up(guest, monkeypatch):
    monkeypatch.setattr(main_process, "STEADY_SECONDS", 1)
    script = f"test -e fixed || {{ echo no database; exit 3; }}; exec {sys.executable} agent.py"
    guest.hand_over("start")
    guest.prepare(command=["sh", "-c", script])
    released = guest.call("release", hooks={}, health=None)
    assert released["crash_looping"] and "no database" in released["failure"]
    assert [each["status"] for each in released["trouble"]["failed_starts"]] == [3, 3]
    (guest.shared / "fixed").touch()
    eventually(guest.supervisor._crashes.needs_attention)
    assert not guest.release()["crash_looping"]
    assert not guest.supervisor._crashes.needs_attention()


def test_an_agent_that_keeps_crashing_after_its_start_is_crash_looping(guest):
    guest.start()
    for crashes in (1, 2, 3):
        os.kill(guest.ask()["pid"], signal.SIGKILL)
        eventually(guest.supervisor._crashes.needs_attention)
        released = guest.call("release", hooks={}, health=None)
        assert (len(released["exits"]), released["crash_looping"]) == (1, crashes == 3)
        guest.call("acknowledge")


@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_exposed_port_is_found_unless_the_spec_names_one(guest, monkeypatch, is_fixed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        guest.declared_port = closed.getsockname()[1]
        monkeypatch.setattr(image, "DEFAULT_PORT", guest.declared_port)
        monkeypatch.setattr(readiness, "START_SECONDS", 1 if is_fixed else 60)
        guest.hand_over("start")
        guest.prepare(exposed=(guest.port, 65535))
        released = guest.call("release", hooks={}, health=None, fixed_port=is_fixed)
    assert released["port"] == (None if is_fixed else guest.port)
    assert (f"port {guest.declared_port}" in str(released["failure"])) == is_fixed


def test_the_images_health_check_must_pass_unless_the_spec_has_health(guest, monkeypatch):
    check = image.HealthCheck(["sh", "-c", "echo warming up; exit 1"], 60)
    guest.hand_over("start")
    guest.prepare(health_check=check)
    monkeypatch.setattr(readiness, "START_SECONDS", 0)
    failure = "the image's HEALTHCHECK ended with status 1: warming up"
    eventually(lambda: failure in guest.call("release", hooks={}, health=None)["failure"])
    assert guest.call("release", hooks={}, health="/")["failure"] is None


BEFORE = {"TOKEN": "1", "FLEETSPEC_MEMORY_URL": "1", "FLEETSPEC_CHAT_MODEL": "1"}


@pytest.mark.parametrize("kind", ["plain", "adapter"])
def test_changed_credentials_are_stale_without_after_restore(guest, kind):
    guest.start(kind, secrets=BEFORE)
    cases = [
        (BEFORE | {"FLEETSPEC_CHAT_MODEL": "2"}, []),
        (BEFORE | {"TOKEN": "2"}, ["TOKEN"]),
        (BEFORE | {"ADDED": "1"}, ["ADDED"]),
        ({"FLEETSPEC_MEMORY_URL": "2"}, ["FLEETSPEC_MEMORY_URL", "TOKEN"]),
        (BEFORE, []),
    ]
    for secrets, stale in cases:
        guest.hand_over("wake", **secrets)
        assert guest.release()["stale"] == stale
    assert guest.call("callbacks") == {"after_restore": False}


@pytest.mark.parametrize(("word", "hooks"), [("callback", {}), ("", {"after_restore": ["true"]})])
def test_after_restore_takes_the_place_of_a_restart(guest, word, hooks):
    guest.start(word, secrets=BEFORE)
    guest.hand_over("wake", TOKEN="2")
    assert guest.release(**hooks)["stale"] == []


def test_after_restore_runs_when_a_secret_changes_while_the_agent_is_awake(guest):
    guest.start("callback", secrets=BEFORE)
    for change in ({"FLEETSPEC_CHAT_MODEL": "2"}, {"TOKEN": "2"}, {"TOKEN": "2"}):
        guest.generation -= 1  # the host repeats the handover
        guest.hand_over("start", **BEFORE | change)
        assert guest.release()["stale"] == []
    assert guest.ask()["events"] == ["verify", "secrets"]


def test_a_warm_instance_is_reseeded_before_its_callback_and_a_wake_is_not(guest):
    guest.prepare("callback")
    guest.release()
    assert guest.call("callbacks") == {"after_restore": True}
    for reason in ("start", "wake"):
        guest.hand_over(reason)
        guest.release()
    state = guest.ask()
    assert state["events"] == ["numpy", "start", "verify", "wake", "verify"]
    assert state["drawn"] != 0.13436424411240122  # the first number after `random.seed(1)`


def test_each_due_time_runs_after_restore_once(guest):
    guest.start("callback")
    for due in (60, 60, 120):
        assert not guest.call("schedule", due=due, command=[]).get("failure")
    assert guest.ask()["events"] == ["verify", "schedule", "schedule"]
