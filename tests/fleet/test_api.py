"""Applications and operators work on two vm hosts through one ingress, without SSH."""

import json
import os
import subprocess

import pytest

from fleetspec.contract.users import shard_key
from fleetspec_client import ApiError, Client
from tests.support import applications, lab_ingress, releases
from tests.support.lab_ingress import TOKENS
from tests.support.waiting import eventually

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def lab(two_hosts):
    lab = two_hosts.only("lab-1", "lab-2", reset=True)
    with lab.edit() as fleet:
        lab_ingress.declare(lab, fleet)
        fleet["storage"] = {"overcommit": 1000}
        fleet["images"]["node"] = releases.node_image(lab, 1)
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "120s"}}
        fleet["risk_policies"] = {"plain": {"tiers": {"low": {}}, "default": "low"}}
        node = {"image": "node", "suspend": "manual", "persist": ["/data"], "risk": "plain"}
        node["on_demand"] = {"max": 64, "sizes": {"large": {"memory": "384MiB"}}}
        fleet["tenants"]["demo"]["agents"] = {
            "notes": {"image": "notes", "suspend": "manual", "per_user": {"max": 64}},
            "node": {**node, "self_service": ["checkpoint", "fork"]},
        }
    lab.run("apply", "--yes", timeout=1800)
    return lab


@pytest.fixture(scope="module")
def address(lab):
    """The first host's ingress."""
    with lab_ingress.connected(lab) as app:
        yield f"https://127.0.0.1:{app.port}", str(lab.directory / "secrets/tls-cert")


@pytest.fixture
def client(address):
    with Client(address[0], "demo", TOKENS["backend"], ca=address[1]) as client:
        yield client


def key_on(lab, host, agent):
    lock = (lab.directory / "fleet.lock").read_text().splitlines()
    keys = (f"user-{number}" for number in range(1000))
    return next(key for key in keys if f"shard demo/{agent}/{shard_key(key)} {host}" in lock)


@pytest.mark.parametrize("language", ["python", "typescript"])
def test_the_example_works_on_an_instance_of_the_other_host(lab, address, language, tmp_path):
    env = {"URL": address[0], "TENANT": "demo", "TOKEN": TOKENS["backend"]}
    env |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), address[1])
    program = applications.install(tmp_path)[language]
    assert applications.run(program, key_on(lab, "lab-2", "notes"), env) == applications.OUTPUT


def test_a_node_agent_made_on_demand_forks_itself_and_expires(client):
    agent = client.create("node", size="large", env={"GREETING": "hi"})
    said = client.call(agent, "/sdk/state").json()
    assert said["greeting"] == "hi" and said["memory"] > 300 * 2**20
    saved = client.call(agent, "/sdk/checkpoint").json()
    assert saved in [each.id for each in client.checkpoints(agent)]
    fork = client.call(agent, "/sdk/fork").json()
    assert not fork["isFork"]
    eventually(lambda: client.call(fork["id"], "/sdk/state").json()["forks"], 60)
    said = client.call(fork["id"], "/sdk/state").json()
    assert said["forks"] == [{"id": fork["id"], "isFork": True}]
    assert said["hooks"][-2:] == ["quiesce", "fork"]

    client.update(agent, lifetime=1)
    eventually(lambda: not list(client.instances(agent="node")), 120)
    with pytest.raises(ApiError, match="no such instance"):
        client.call(fork["id"])


def test_a_viewer_finds_why_an_agent_crashed_and_can_change_nothing(lab, address, client, tmp_path):
    def view(*words):
        env = {"FLEETSPEC_URL": address[0], "SSL_CERT_FILE": address[1], "HOME": str(tmp_path)}
        env |= {"FLEETSPEC_TOKEN": TOKENS["viewer"], "PATH": os.devnull}
        run = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
        return subprocess.run([lab.program, *words], **run)

    agent = client.create("node", key_on(lab, "lab-2", "node"))
    name = f"demo/node/{agent.key}"
    try:
        client.call(agent, "/sdk/crash")
        eventually(lambda: client.get(agent).crashes.restarts, 120)
        assert name in view("status").stdout
        assert "the node agent was told to crash" in view("agent", "show", name).stdout
        for words in (("agent", "sleep"), ("agent", "erase", "--yes"), ("snapshot", "create")):
            done = view(*words, name)
            assert done.returncode == 1 and "role" in done.stderr, done
        events = json.loads(view("audit", "--json", "--instance", name).stdout)
        assert {event["actor"] for event in events} <= {"client:backend", "scheduler"}
    finally:
        client.erase(agent)
