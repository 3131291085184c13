"""Where an instance's stores are, by today's spec. No I/O."""

import contextlib
import ipaddress
from collections.abc import Iterable, Iterator

import msgspec

from fleetspec.contract.groups import DATABASES, Pins
from fleetspec.contract.host import fingerprint
from fleetspec.policy import pins
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent


def stores(agent: Agent, row: InstanceRow) -> list[Store]:
    """Those that hold data. A drill has none that is shared, since that would be live data."""
    found = []
    for given in agent.config.group.stores if agent.config.group else ():
        if given.type == "git" or given.type == "mcp" or given.type == "vm":
            continue
        store = Store(
            name=given.name,
            type=given.type,
            tenant=row.tenant,
            instance=row.id,
            url=agent.group_secrets.get(f"{given.name}.url", b"").decode(errors="replace"),
            place=given.place,
            capture=given.capture,
            restore=given.restore,
            fingerprint=given.fingerprint,
            erase=given.erase,
        )
        if row.reason != "drill" or not naming.is_shared(store):
            found.append(store)
    return found


def own(agent: Agent, row: InstanceRow) -> list[Store]:
    return [store for store in stores(agent, row) if not naming.is_shared(store)]


def describe(store: Store) -> str:
    """The same for as long as it names the same data. It tells nothing of the URL."""
    if store.type == "command":
        return "its commands"
    server = naming.server(store)
    where = fingerprint((server.host, server.port, server.database))[:6]
    word = "prefix" if store.type == "redis" else "schema"
    return f"the {word} {naming.place(store)} in database #{where}"


def described(found: Iterable[Store]) -> dict[str, str]:
    return {store.name: describe(store) for store in found}


def declared_pins(agent: Agent, row: InstanceRow) -> Pins:
    """All but the tools, which only their server knows."""
    assert agent.config.group is not None
    places = described(stores(agent, row))
    return msgspec.structs.replace(pins.declared(agent.config.group), places=places)


def differences(agent: Agent | None, row: InstanceRow) -> list[pins.Difference]:
    """Those that its next wake will not simply follow."""
    if not (agent and agent.config.group and row.group) or row.state == "new":
        return []
    try:
        today = declared_pins(agent, row)
    except OperationError:
        return []  # a bad URL, which its wake reports
    kept = row.group.kept_against == pins.edition(today)
    return [found for found in pins.differences(row.group.pins, today) if found.holds or kept]


def destinations(agent: Agent, row: InstanceRow) -> Iterator[str]:
    """In the form of `egress`. A drill has none, as it goes through `lending.proxies`."""
    with contextlib.suppress(OperationError):
        for store in stores(agent, row) if row.group and row.reason != "drill" else ():
            if store.type in DATABASES:
                server = naming.server(store)
                yield f"{_target(server.host)}:{server.port}"


def _target(host: str) -> str:
    try:
        network = ipaddress.ip_network(host)
    except ValueError:
        return host.rstrip(".")
    return f"[{network}]" if network.version == 6 else str(network)
