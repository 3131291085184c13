"""An agent checkpoints and forks itself, through the real door and the SDKs."""

import json
import socket
import subprocess
import time
from pathlib import Path

import pytest

from fleetspec.contract import wire
from fleetspec.guest import cooperation, copies, gate
from fleetspec.guest.services import Door
from tests.support import operator_tools
from tests.support.command import CHECKOUT
from tests.support.shop import create, document
from tests.support.waiting import eventually


@pytest.fixture
def fleet(start):
    spec = document(hosts=("alpha",))
    spec["risk_policies"] = {"plain": {"tiers": {"low": {}}, "default": "low"}}
    agents = spec["tenants"]["sales"]["agents"]
    agents["notes"] |= {"risk": "plain", "self_service": ["checkpoint", "fork"]}
    agents["box"] |= {"risk": "plain", "self_service": ["checkpoint"]}
    return start(spec)


@pytest.fixture
def inside(fleet, monkeypatch):
    """Makes this process an instance's guest."""
    doors = []

    def enter(instance):
        def identity():
            return instance, fleet.host.machine(instance).generation

        doors.append(Door(identity, lambda _: None, lambda: dial(fleet, instance), port=0))
        url = f"http://127.0.0.1:{doors[-1].listener.getsockname()[1]}/-"
        monkeypatch.setenv("FLEETSPEC_GATEWAY_URL", url)
        return instance

    yield enter
    for door in doors:
        door.listener.close()


def dial(fleet, instance):
    line = socket.socket(socket.AF_UNIX)
    line.connect(fleet.gateway_path(instance))
    return line


def ask_again(fleet, instance, call, target, began=None):
    """Repeat a call, as a guest does that a snapshot of it has resumed."""
    attempt = {"id": call, "generation": fleet.host.machine(instance).generation, "repeat": True}
    attempt |= {"began": began or time.time(), "offset": None, "method": "POST", "target": target}
    with dial(fleet, instance) as line, line.makefile("rb") as frames:
        line.sendall(json.dumps({**attempt, "headers": [], "length": 0}).encode() + b"\n")
        _, body = (frames.read(*wire.LENGTH.unpack(frames.read(4))) for _ in range(2))
    return json.loads(body)


def test_each_copy_gets_its_answer_and_no_repeat_makes_another(fleet, inside):
    path = create(fleet)
    parent = inside(path.rpartition("/")[2])
    saved, fork = copies.checkpoint(), copies.fork()
    assert (fleet.ok("GET", f"/instances/{fork.id}")["forked_from"], fork.is_fork) == (
        parent,
        False,
    )
    assert ask_again(fleet, fork.id, f"{parent}-1-2", "/-/fork") == {"id": fork.id, "is_fork": True}
    fleet.ok("POST", f"{path}/restore", {"checkpoint": saved})
    fleet.host.restart()
    assert ask_again(fleet, parent, f"{parent}-1-1", "/-/checkpoint") == {"id": saved}
    assert ask_again(fleet, parent, f"{parent}-1-2", "/-/fork") == fork._asdict()
    assert (
        "a day ago" in ask_again(fleet, parent, f"{parent}-1-3", "/-/fork", 1)["error"]["message"]
    )
    assert len(fleet.ok("GET", "/instances?agent=notes")["instances"]) == 2
    first = fleet.ok("GET", f"{path}/checkpoints")["checkpoints"][0]
    assert (first["id"], first["reason"], first["pinned"]) == (saved, "agent", False)


def test_only_what_the_spec_allows(fleet, inside):
    inside(fleet.ok("POST", "/instances", {"agent": "box"})["id"])
    with pytest.raises(gate.NotRun, match="`fork` in the agent's `self_service`"):
        copies.fork()


NODE_AGENT = """
import * as sdk from "SDK/index.js";
const seen = [sdk.generation(), sdk.secret("TOKEN"), sdk.secret("ABSENT") ?? null];
sdk.quiesce(async () => { seen.push("quiesce"); });
sdk.verify(() => { throw new Error("bad\\nstate"); });
seen.push(await sdk.gate("search", {text: "x"}, () => "ran"), (await sdk.fork()).isFork);
seen.push(await sdk.gate("search", {lost: new Map()}, () => "ran").catch((error) => error.name));
await sdk.hold(() => new Promise((done) => process.stdin.once("end", done).resume()));
console.log(JSON.stringify(seen));
"""


def test_the_node_sdk_has_hooks_holds_and_the_gate(fleet, inside, tmp_path):
    inside(create(fleet).rpartition("/")[2])
    shared = tmp_path / "fleetspec"
    holds = shared / "holds"
    for directory in (holds, shared / "callbacks", shared / "secrets"):
        directory.mkdir(parents=True)
    (shared / "generation").write_text("7\n")
    (shared / "secrets/TOKEN").write_text("s\n")
    sdk = CHECKOUT / "src/fleetspec/guest/node/fleetspec-guest"
    (tmp_path / "agent.mjs").write_text(NODE_AGENT.replace("SDK", str(sdk)))
    script = 'mount --bind "$0" /run && exec "$1" "$0/agent.mjs"'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path, operator_tools.program("node")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        eventually(lambda: agent.poll() is not None or cooperation.count_holds(holds))
        callbacks = Path(f"/proc/{agent.pid}/root/run/fleetspec/callbacks")
        assert cooperation.call_back(callbacks, "quiesce", 30) is None
        assert cooperation.call_back(callbacks, "verify", 30).endswith("Error: bad state")
        assert not cooperation.has_after_restore(callbacks, 30)
        seen = json.loads(agent.communicate(timeout=30)[0])
    assert seen == [7, "s\n", None, "ran", False, "NotRun", "quiesce"]
    assert cooperation.count_holds(holds) == 0
