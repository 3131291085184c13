"""Says where the current spec puts an instance's stores. It does no I/O."""

import contextlib
import ipaddress
from collections.abc import Iterable, Iterator

import msgspec

from fleetspec.contract.groups import DATABASES, PLACE_KEYS, Pins
from fleetspec.contract.host import fingerprint
from fleetspec.policy import pins
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import Agent


def stores(agent: Agent, row: InstanceRow) -> list[Store]:
    """Return the stores that hold data. A drill gets no shared one, as that has live data."""
    found = stores_of(agent, row.id)
    return [store for store in found if row.reason != "drill" or not naming.is_shared(store)]


def stores_of(agent: Agent, instance_id: str) -> list[Store]:
    found = []
    for given in agent.config.group.stores if agent.config.group else ():
        if given.type == "git" or given.type == "mcp" or given.type == "vm":
            continue
        store = Store(
            name=given.name,
            type=given.type,
            tenant=agent.config.tenant,
            instance=instance_id,
            url=agent.group_secrets.get(f"{given.name}.url", b"").decode(errors="replace"),
            place=given.place,
            capture=given.capture,
            restore=given.restore,
            fingerprint=given.fingerprint,
            erase=given.erase,
        )
        found.append(store)
    return found


def own(agent: Agent, row: InstanceRow) -> list[Store]:
    return [store for store in stores(agent, row) if not naming.is_shared(store)]


def describe(store: Store) -> str:
    """Identify a store's data in words that are stable and reveal nothing of the URL."""
    if store.type == "command":
        return "its commands"
    server = naming.server(store)
    where = fingerprint((server.host, server.port, server.database))[:6]
    within = "on server" if store.type == "chroma" else "in database"
    return f"the {PLACE_KEYS[store.type]} {naming.place(store)} {within} #{where}"


def described(found: Iterable[Store]) -> dict[str, str]:
    return {store.name: describe(store) for store in found}


def declared_pins(agent: Agent, row: InstanceRow) -> Pins:
    """Return the spec's pins without the tools, which only their server knows."""
    assert agent.config.group is not None
    places = described(stores(agent, row))
    return msgspec.structs.replace(pins.declared(agent.config.group), places=places)


def differences(agent: Agent | None, row: InstanceRow) -> list[pins.Difference]:
    """Return the changes of pins that the instance's next wake will not simply adopt."""
    if not (agent and agent.config.group and row.group) or row.state == "new":
        return []
    try:
        current = declared_pins(agent, row)
    except OperationError:
        return []  # a bad URL, which its wake reports
    kept = row.group.kept_against == pins.edition(current)
    return [found for found in pins.differences(row.group.pins, current) if found.holds or kept]


def destinations(agent: Agent, row: InstanceRow) -> Iterator[str]:
    """Yield the stores' servers as `egress` rules. Drills and Chroma stores use proxies instead."""
    with contextlib.suppress(OperationError):
        for store in stores(agent, row) if row.group and row.reason != "drill" else ():
            if store.type in DATABASES and store.type != "chroma":
                server = naming.server(store)
                yield f"{_target(server.host)}:{server.port}"


def _target(host: str) -> str:
    try:
        network = ipaddress.ip_network(host)
    except ValueError:
        return host.rstrip(".")
    return f"[{network}]" if network.version == 6 else str(network)
