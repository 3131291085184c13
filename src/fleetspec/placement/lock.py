"""The format of fleet.lock: which host owns each instance, and the inputs' digests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fleetspec.contract.host import Artifacts
from fleetspec.spec.files import LOCK_FILE
from fleetspec.spec.problems import Position, Problem, SpecError

FILE_NAME = LOCK_FILE
# 2 adds the lines `from` and `blank`, and 3 `storage`. All are read, and the last is written.
FORMATS = ("1", "2", "3")
STORAGE_ID = r"[0-9a-f]{16}"
# In place of a storage id: the next apply accepts whatever storage the host has.
FORGOTTEN = "forgotten"

_HEADER = "# Written by fleetspec. Commit it: it says which host holds each instance's state.\n"
_KINDS = ("format", "fleet", "input", "place", "shard", "from", "blank", "storage")
_NAME = r"[a-z0-9][a-z0-9_.-]*"
_ANCESTOR = re.compile(r"^\|{7}.*?^={7}$", re.MULTILINE | re.DOTALL)
_MARKER = re.compile(r"^(?:<{7}|={7}|>{7})(?: .*)?$", re.MULTILINE)
_LINE = re.compile(
    rf"format [0-9]+|fleet {_NAME}|input {_NAME}(?:/{_NAME})? \S+"
    rf"|place {_NAME}/{_NAME}(?:/[1-9][0-9]*)? {_NAME}|shard {_NAME}/{_NAME}/[0-9]{{2}} {_NAME}"
    rf"|(?:from|blank) {_NAME}/{_NAME}(?:/[0-9]+)? {_NAME}(?:,{_NAME})*"
    rf"|storage {_NAME} (?:{STORAGE_ID}|{FORGOTTEN})"
)


@dataclass(frozen=True)
class Placement:
    instances: Mapping[str, str] = field(default_factory=dict)  # TENANT/AGENT[/KEY] -> host
    shards: Mapping[str, str] = field(default_factory=dict)  # TENANT/AGENT/NN -> host
    # A unit's earlier hosts, latest first: those that may still hold its state, and those whose
    # copy was given up.
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    abandoned: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def units(self) -> dict[str, str]:
        return {**self.instances, **self.shards}

    def with_owners(self, owners: Mapping[str, str]) -> "Placement":
        instances, shards = (
            {unit: owners.get(unit, host) for unit, host in table.items()}
            for table in (self.instances, self.shards)
        )
        return replace(self, instances=instances, shards=shards)


@dataclass(frozen=True)
class Lock:
    fleet: str
    inputs: Mapping[str, str]
    placement: Placement
    storage: Mapping[str, str] = field(default_factory=dict)  # the id of each host's storage
    # Where each entry was read, by its first two words.
    positions: Mapping[str, Position] = field(default_factory=dict, compare=False)


def pinned_inputs(
    artifacts: Artifacts, images: Mapping[str, str], pins: Mapping[str, str]
) -> dict[str, str]:
    return {
        **pins,
        "firecracker": artifacts.firecracker,
        "guest": artifacts.guest,
        "libraries": artifacts.libraries,
        "scheduler": artifacts.scheduler,
        **{f"image/{name}": artifact for name, artifact in images.items() if name not in pins},
    }


def lock_lines(lock: Lock) -> list[str]:
    placed = lock.placement
    lines = [f"fleet {lock.fleet}", f"format {FORMATS[-1]}"]
    lines += (f"from {unit} {','.join(hosts)}" for unit, hosts in placed.origins.items())
    lines += (f"blank {unit} {','.join(hosts)}" for unit, hosts in placed.abandoned.items())
    lines += (f"input {name} {artifact}" for name, artifact in lock.inputs.items())
    lines += (f"place {name} {host}" for name, host in placed.instances.items())
    lines += (f"shard {name} {host}" for name, host in placed.shards.items())
    lines += (f"storage {host} {found}" for host, found in lock.storage.items())
    return sorted(lines)


def format_lock(lock: Lock) -> str:
    return _HEADER + "".join(f"{line}\n" for line in lock_lines(lock))


def without_markers(text: str) -> str:
    """Keep both sides of each merge conflict, but not their ancestor. Lines keep their numbers."""
    text = _ANCESTOR.sub(lambda found: "\n" * found[0].count("\n"), text)
    return _MARKER.sub("", text)


def parse_lock(text: str, file: str) -> Lock:
    tables: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS}
    positions: dict[str, Position] = {}
    problems = []
    for number, line in enumerate(text.split("\n"), start=1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        position = Position(file, number)
        if not _LINE.fullmatch(" ".join(words)):
            problems.append(Problem(position, "this is not a lock entry; restore it from git"))
            continue
        kind, *subject, value = words
        entry = " ".join(words[:-1])
        if tables[kind].setdefault("".join(subject), value) != value:
            message = f"`{entry}` contradicts line {positions[entry].line}; keep the true one"
            problems.append(Problem(position, message))
        positions.setdefault(entry, position)
    version = tables["format"].get("", "")
    if version not in ("", *FORMATS):
        message = f"this fleetspec cannot read lock format {version[:9]}; upgrade fleetspec"
        raise SpecError([Problem(positions["format"], message)])
    if not problems and not (version and tables["fleet"]):
        message = "the lock lacks its `fleet` or `format` line; restore it from git"
        problems.append(Problem(Position(file, 1), message))
    if problems:
        raise SpecError(problems)
    pasts = (
        {unit: tuple(hosts.split(",")) for unit, hosts in tables[kind].items()}
        for kind in ("from", "blank")
    )
    placement = Placement(tables["place"], tables["shard"], *pasts)
    return Lock(tables["fleet"][""], tables["input"], placement, tables["storage"], positions)
