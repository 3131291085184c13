"""An agent with services and every tier on a lab host, and this machine's service in its reach."""

import contextlib
import json
import subprocess
from urllib.parse import urlsplit

from fleetspec import spec
from fleetspec.client.approver import Signer
from fleetspec.contract import control
from fleetspec.contract.actions import Query, Statement
from tests.support import approvers
from tests.support.services import CREDENTIAL, Service
from tests.support.waiting import eventually

PORT, MCP_PORT = 9100, 9101
KEY = "secrets/approver"


def declare(lab, fleet):
    """Add the image `actor`, its services and its policies. Return an agent for `demo`."""
    fleet["images"]["actor"] = lab.copy_agent("actor", start="warm")
    url, bearer = f"http://127.0.0.1:{PORT}", {"file": "secrets/billing"}
    (lab.directory / "secrets/billing").write_text(CREDENTIAL)
    (lab.directory / "secrets/announce").write_text(f"{url}/hook")
    fleet.setdefault("services", {}).update(
        billing={"kind": "http", "url": f"{url}/api", "bearer": bearer},
        model={"kind": "model", "url": f"{url}/v1", "bearer": bearer},
        search={"kind": "mcp", "url": f"http://127.0.0.1:{MCP_PORT}/mcp"},
    )
    fleet["tenants"]["demo"]["approvers"] = {
        "finance": {
            "notify": {"webhook": {"file": "secrets/announce"}},
            "members": {"lead": {"public_key": approvers.ssh_key(lab.directory / KEY)}},
        }
    }
    critical = {"checkpoint": "group", "approval": {"by": "finance"}}
    tiers = {"low": {}, "medium": {"checkpoint": "vm"}, "critical": critical}
    rules = [
        {"service": "model", "tier": "low"},
        {"method": "GET", "tier": "low"},
        {"tool": "read_file", "tier": "low"},
        {"service": "search", "tier": "low"},
        {"tool": "refund", "tier": "low"},  # the gateway sees its call to the service
        {"tool": "write_file", "tier": "medium"},
        {"path": "/quotes**", "tier": "medium"},
        {"path": "/deploy", "tier": "high"},
        {"tool": "patch", "tier": "high"},
    ]
    fleet["risk_policies"] = {}
    for breach in ("rollback", "sandbox", "ask"):
        high = {"checkpoint": "group", "review": {"deny_paths": ["/app/**"], "otherwise": breach}}
        fleet["risk_policies"][breach] = {"tiers": {**tiers, "high": high}, "rules": rules}
    fleet.setdefault("suspend_policies", {}).update(
        alert={"idle_after": "1h", "waiting_after": "1h", "wake_timeout": "60s"},
        patient={"idle_after": "1h", "waiting_after": "3s", "wake_timeout": "60s"},
    )
    return {
        "image": "actor",
        "hooks": {"after_restore": ["true"]},  # so that its agents share one warm template
        "services": ["billing", "model", "search"],
        "risk": "rollback",
        "suspend": "alert",
    }


@contextlib.contextmanager
def forwarded(lab, port, url, host=None):
    """Puts a server of this machine's at `port` on the host's loopback."""
    options = ["-F", lab.ssh_config, "-oControlPath=none", "-oExitOnForwardFailure=yes"]
    options += [f"-R127.0.0.1:{port}:{urlsplit(url).netloc}", host or lab.hosts[0]]
    options += ["echo ready; cat"]
    with subprocess.Popen(["ssh", *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ssh:
        assert ssh.stdout.readline() == b"ready\n"
        yield


@contextlib.contextmanager
def serving(lab):
    with Service() as service, forwarded(lab, PORT, service.url):
        yield service


def tell(agent, route, **fields):
    return agent.ask(route, json.dumps(fields))


def answer(agent, name):
    """Wait for the reply to the call that `/begin` began under this name."""
    eventually(lambda: tell(agent, "/").get(name), 120)
    return tell(agent, "/")[name]


def actions(agent, state=None):
    found = agent.host.call(control.ACTIONS, instance=agent.name, closed=True, limit=10_000)
    return [shown.action for shown in found if state in (None, shown.action.state)]


def awaiting(agent, state="pending"):
    eventually(lambda: actions(agent, state), 240)
    return actions(agent, state)[-1]


def decide(host, action, decision="approve"):
    (shown,) = host.client.call(control.ACTIONS, Query(id=action.id))
    signer = Signer(spec.load(host.lab.directory), host.lab.directory / KEY)
    statement = Statement(id=action.id, decision=decision, seen=shown.seen)
    host.client.call(control.APPROVER, signer.sign(host.name, statement))
