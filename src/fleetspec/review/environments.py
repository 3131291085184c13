"""Compares two environments: fleets that have different names, and no server in common."""

from collections.abc import Iterator
from dataclasses import dataclass

from fleetspec.review.comparison import Revision
from fleetspec.spec import Fleet
from fleetspec.spec.tree import Items, KeyPath, Map, Node

# As in any diff, these sections' values are not shown.
_UNSHOWN = {"env", "args", "data"}


@dataclass(frozen=True)
class Difference:
    key: str
    against: str | None  # None: that side lacks the key
    fleet: str | None


@dataclass(frozen=True)
class Comparison:
    against: str
    fleet: str
    differences: list[Difference]


def are_environments(one: Fleet, other: Fleet) -> bool:
    def servers(fleet: Fleet) -> set[object]:
        return {(host.address, host.ssh.port or 22, host.ssh.jump) for host in fleet.hosts.values()}

    return one.name != other.name and servers(one).isdisjoint(servers(other))


def compare(against: Revision, fleet: Revision) -> Comparison:
    """Find what differs in the resolved specs, and then in the inputs that the locks pin."""
    found = list(_below((), against.fleet.source.root, fleet.fleet.source.root))
    theirs, ours = _inputs(against), _inputs(fleet)
    for name in sorted(theirs.keys() & ours.keys()):
        if theirs[name] != ours[name]:
            found.append(Difference(f"fleet.lock: {name}", theirs[name], ours[name]))
    differences = [each for each in found if each.key != "name"]
    return Comparison(against.fleet.name, fleet.fleet.name, differences)


def _inputs(revision: Revision) -> dict[str, str]:
    inputs = {"guest": revision.artifacts.guest}
    inputs |= {f"image/{name}": artifact for name, artifact in revision.images.items()}
    for key, pin in revision.pins.items():
        if key.startswith("promoted/"):  # Its pin says what the other fleet called it.
            inputs[f"image/{key.partition('/')[2]}"] = pin.partition("@")[0] or "not promoted"
    return inputs


def _below(path: KeyPath, theirs: Node, ours: Node) -> Iterator[Difference]:
    if isinstance(theirs, Map) and isinstance(ours, Map):
        for key in dict.fromkeys((*theirs, *ours)):
            yield from _below((*path, key), theirs.get(key), ours.get(key))
    elif theirs != ours:
        sides = [None if node is None else _summary(node) for node in (theirs, ours)]
        if len(path) > 1 and path[-2] in _UNSHOWN:
            sides = [side and "a value" for side in sides]
            sides[1] = "another value" if all(sides) else sides[1]
        yield Difference(".".join(map(str, path)), *sides)


def _summary(node: Node) -> str:
    if isinstance(node, Map):
        return f"{{{', '.join(node)}}}"
    if isinstance(node, Items):
        return f"[{', '.join(map(_summary, node))}]"
    return node or '""'
