"""Finds the stores that a host would refuse, before the host changes.

Servers are tried from the host, since their names, authorities and access rules depend on it.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from fleetspec import resources
from fleetspec.contract import store_urls
from fleetspec.contract.groups import DATABASES, PLACE_KEYS, secret_path
from fleetspec.contract.layout import INSTANCE_ID_LENGTH
from fleetspec.contract.wording import one_line
from fleetspec.planning.hostplan import HostPlan
from fleetspec.planning.intent import Secrets
from fleetspec.render.desired import DesiredHost
from fleetspec.spec.context import INSTANCE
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


class _Place(NamedTuple):
    label: str
    tenant: str
    type: str
    server: store_urls.Server
    name: str  # the schema, prefix or database, with the tenant filled in

    @property
    def is_redis(self) -> bool:
        return self.type == "redis"

    @property
    def space(self) -> tuple[str, int, str]:
        """The scope in which its name is unique. Redis's channels span its databases."""
        host, port = self.server.host.rstrip("."), self.server.port
        return host, port, "" if self.is_redis else self.server.database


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
    if len(fleet) > 1:
        refusals += _on_loopback(_places(stores))
    everywhere = (store for desired in fleet.values() for store in _stores(desired, secrets))
    refusals += _overlaps(_places(stores), _places(everywhere))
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


def _places(stores: Iterable[_Store]) -> list[_Place]:
    places = []
    for store in stores:
        with contextlib.suppress(store_urls.BadUrl):  # It is reported above.
            server = store_urls.server(store.type, store.url or "")
            name = store.place.replace("{tenant}", store.tenant)
            places.append(_Place(store.label, store.tenant, store.type, server, name))
    return places


def _on_loopback(places: Iterable[_Place]) -> Iterator[str]:
    for place in places:
        if place.type == "chroma" and place.server.is_loopback:
            yield (
                f"the store {place.label}: its `url` names loopback, so an instance that moves to "
                "another host would lose its data; name a server that every host reaches"
            )


def _overlaps(places: Iterable[_Place], among: Sequence[_Place]) -> Iterator[str]:
    """Refuse each shared place that overlaps another tenant's, or an instance's own.

    Places with `{instance}` never meet each other, since each holds a random id of a fixed length.
    The spec cannot find the others, because only the secret URLs tell which stores share a server.
    """
    for place in places:
        if INSTANCE in place.name:
            continue
        others = (o for o in among if o.space == place.space and _overlap(place, o))
        if other := next(others, None):
            word = PLACE_KEYS[place.type]
            yield (
                f"the store {place.label}: its shared {word} overlaps that of {other.label} on the "
                f'same server; give it a `{word}` of its own, such as "shared_{{tenant}}'
                f'{":" * place.is_redis}"'
            )


def _overlap(shared: _Place, other: _Place) -> bool:
    head, is_own, _ = other.name.partition(INSTANCE)
    if not is_own and other.tenant == shared.tenant:
        return False  # `shared: true` asks for this.
    if not shared.is_redis:
        return shared.name == other.name
    if not shared.name.startswith(head):
        return head.startswith(shared.name)
    rest = shared.name.removeprefix(head)[:INSTANCE_ID_LENGTH]
    return not is_own or bool(re.fullmatch("[0-9a-f]*", rest))


def _question(store_type: str, url: str) -> str:
    endpoint = (*store_urls.server(store_type, url)[1:], *store_urls.tls(store_type, url))
    kind = "postgres" if store_type == "pgvector" else store_type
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
