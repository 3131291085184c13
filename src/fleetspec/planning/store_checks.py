"""Finds the stores that a host would refuse, before the host changes.

Servers are tried from the host, since their names, authorities and access rules depend on it.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from fleetspec import resources
from fleetspec.contract import store_urls
from fleetspec.contract.groups import DATABASES, secret_path
from fleetspec.contract.wording import one_line
from fleetspec.planning import store_overlaps
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Secrets
from fleetspec.render.desired import DesiredHost
from fleetspec.ssh.connection import Result

# The program is the first line of its input, and the stores follow. No secret is an argument.
PROBE = ("/usr/bin/python3", "-ISc", "import json; exec(json.loads(input()))")

_SOURCE = resources.PACKAGE / "scheduler/stores/probe.py"


class _Store(NamedTuple):
    label: str
    tenant: str
    type: str
    place: str
    secret: str  # the path of its URL in the release
    url: str | None  # None if this machine cannot read the secret


def add(
    plan: HostPlan, fleet: Mapping[str, DesiredHost], secrets: Secrets, run: Callable[..., Result]
) -> HostPlan:
    """`run` is the host's `Connection.run`."""
    stores = list(_stores(fleet[plan.host], secrets))
    if not stores:
        return plan
    refused: dict[str, list[str]] = {}  # the stores' labels, by the reason
    unchecked: dict[str, list[str]] = {}
    asked: dict[str, list[str]] = {}  # and by the probe's input
    for store in stores:
        # A server that has gone wrong since must not hold up an apply that does not concern it.
        is_new = plan.scheduler == "restart" or store.secret in plan.secrets
        try:
            question = None if store.url is None else _question(store.type, store.url)
        except store_urls.BadUrl as error:
            refused.setdefault(str(error), []).append(store.label)
            continue
        if is_new and question:
            asked.setdefault(question, []).append(store.label)
        elif is_new:
            unchecked.setdefault("its `url` is not available here", []).append(store.label)
    for labels, (verdict, why) in zip(asked.values(), _ask(plan, [*asked], run), strict=True):
        if verdict != "safe":
            (refused if verdict == "unsafe" else unchecked).setdefault(why, []).extend(labels)
    refusals = [f"{_named(labels)}: {one_line(why)}" for why, labels in refused.items()]
    everywhere = (store for desired in fleet.values() for store in _stores(desired, secrets))
    refusals += store_overlaps.find(_places(stores), _places(everywhere))
    warnings = [f"not checked: {_named(own)}: {one_line(why)}" for why, own in unchecked.items()]
    return plan.amended(refusals=refusals, warnings=warnings)


def _stores(desired: DesiredHost, secrets: Secrets) -> Iterator[_Store]:
    for name, agent in desired.agents.items():
        for store in agent.group.stores if agent.group else ():
            path = secret_path(agent.tenant, agent.name, f"{store.name}.url")
            if store.type in DATABASES and path in desired.secrets:
                value = secrets.get(desired.secrets[path])
                url = value.decode(errors="replace") if isinstance(value, bytes) else None
                label = f"{store.name} of {name}"
                yield _Store(label, agent.tenant, store.type, store.place, path, url)


def _places(stores: Iterable[_Store]) -> list[store_overlaps.Place]:
    places = []
    for store in stores:
        with contextlib.suppress(store_urls.BadUrl):  # It is reported above.
            server = store_urls.server(store.type, store.url or "")
            name = store.place.replace("{tenant}", store.tenant)
            places.append(store_overlaps.Place(store.label, store.tenant, server, name))
    return places


def _question(store_type: str, url: str) -> str:
    endpoint = (*store_urls.server(store_type, url)[1:], *store_urls.tls(store_type, url))
    kind = "redis" if store_type == "redis" else "postgres"
    return json.dumps({"type": kind, "endpoint": endpoint, "login": store_urls.login(url)})


def _ask(plan: HostPlan, questions: list[str], run: Callable[..., Result]) -> list[tuple[str, str]]:
    """Return a verdict and its reason for each question."""
    if not questions:
        return []
    if missing := sorted({"python3", "ca-certificates"} & set(plan.packages)):
        return [("unknown", f"the host does not have {missing[0]} yet")] * len(questions)
    program = f"{json.dumps(_SOURCE.read_text())}\n[{','.join(questions)}]"
    result = run(PROBE, stdin=program.encode(), timeout=120 + 10 * len(questions))
    try:
        return msgspec.json.decode(result.stdout, type=list[tuple[str, str]])
    except ValueError:
        # Its error output is not shown, because a traceback could quote a password.
        return [("unknown", f"the check ended with status {result.status}")] * len(questions)


def _named(labels: list[str]) -> str:
    return f"the store{'s' * (len(labels) > 1)} {', '.join(labels)}"
