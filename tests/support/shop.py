"""A fleet with every kind of agent and of token, for the tests of the API."""

import contextlib
import http.client
import json

from fleetspec.contract import users
from tests.support import specs
from tests.support.services import script


def _client(variable, *scopes, **keys):
    return {"tokens": {"env": variable}, **({"scopes": list(scopes)} if scopes else {}), **keys}


def document(hosts=("alpha", "beta"), **tenant):
    box = {
        "max": 6,
        "max_lifetime": "1h",
        "images": ["next"],
        "sizes": {"large": {"memory": "512MiB", "vcpus": 2}},
    }
    agents = {
        "notes": {"per_user": {"max": 100}, "secrets": {"TOKEN": {"env": "AGENTS"}}},
        "box": {"on_demand": box, "env": {"MODE": "a"}},
        "clerk": {"count": 2},
    }
    clients = {
        "web": _client("WEB", "call", "read", "manage"),
        "coder": _client("CODER", "call", "read", "manage", "workspace"),
        "old": _client("OLD"),
        "reader": _client("READER", "read"),
        "manager": _client("MANAGER", "manage"),
        "kiosk": _client("KIOSK", "call", "read", "manage", agents=["box"]),
    }
    operators = {role: {"role": role, "token": {"env": role.upper()}} for role in ROLES}
    operators["outsider"] = {"role": "admin", "token": {"env": "OUTSIDER"}, "tenants": ["other"]}
    spec = specs.document(agents, hosts, {"clients": clients, **tenant}, operators=operators)
    spec["images"]["next"] = spec["images"]["web"]
    spec["ingress"] = {}
    spec["tenants"]["other"] = {
        "key": {"env": "OTHER_KEY"},
        "agents": {"notes": {"image": "web", "per_user": {"max": 10}}},
        "clients": {"app": _client("OTHER", "call", "read", "manage")},
    }
    return spec


ROLES = ("viewer", "operator", "admin")


def keys_on(fleet, host, count=1, agent="notes"):
    """Return users' keys whose instances belong on a host."""
    owners = fleet.host.manager.release.agents["sales", agent].config.per_user.owners
    keys = (f"user-{number:03}" for number in range(1000))
    return [key for key in keys if owners[users.shard_of(key)] == host][:count]


def create(fleet, host="beta", **fields):
    """Create a user's instance on a host, through the first host, and return its path."""
    (key,) = keys_on(fleet, host if host in fleet.hosts else "alpha")
    made = fleet.ok("POST", "/instances", {"agent": "notes", "key": key, **fields})
    return f"/instances/{made['id']}"


PRICES = {
    "currency": "USD",
    "vcpu_hour": 3.6,
    "memory_gib_hour": 0,
    "storage_gib_month": 0.08,
    "snapshot_write_gib": 1,
    "models": {"small-*": {"input": 1000, "output": 10_000}},
}


def with_model(service, hosts=("alpha", "beta"), **per_user):
    """`notes` may call the model of tests/support/services.py, where a call costs 0.46."""
    spec = document(hosts, budget={"instances": 40, "model_tokens_per_day": 10**6})
    spec["prices"] = PRICES
    spec["services"] = {"model": {"kind": "model", "url": f"{service.url}/v1"}}
    spec["risk_policies"] = {"plain": {"tiers": {"low": {}}, "default": "low"}}
    notes = spec["tenants"]["sales"]["agents"]["notes"]
    notes |= {"services": ["model"], "risk": "plain", "per_user": {"max": 100, **per_user}}
    return spec


def ask_model(fleet, instance_id, model="small-1", headers=None):
    """Call it from inside an awake instance, and return the status."""
    port = fleet.door(lambda: instance_id).listener.getsockname()[1]
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": script()}]})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as line:
        line.request("POST", "/model/chat/completions", body, headers or {})
        (reply := line.getresponse()).read()
        return reply.status
