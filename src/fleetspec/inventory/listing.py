"""Hosts that another tool listed, in the words of a spec."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from fleetspec.spec import Position, Problem, SpecError
from fleetspec.spec.model.hosts import Host

MAX_HOSTS = 10_000
_ANY_CAPACITY = {"vcpus": "1", "memory": "1GiB", "disk": "1GiB"}

Settings = dict[str, Any]  # Its values are text, or more settings.


@dataclass
class Listing:
    file: str
    text: str  # of that file, to find lines in
    hosts: dict[str, Settings] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)  # about all that was left out

    def position(self, name: str) -> Position:
        found = re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", self.text)
        return Position(self.file, self.text.count("\n", 0, found.start()) + 1 if found else 1)

    def note(self, name: str, message: str) -> None:
        self.notes.append(Problem(self.position(name), f"{name[:100]} {message}"))

    def add(self, given: str, settings: Settings) -> None:
        name, settings = spec_name(given, "."), _as_text(settings)
        try:
            Host.model_validate({"capacity": _ANY_CAPACITY, **settings})
        except ValidationError as failure:
            error = failure.errors()[0]
            key = ".".join(part for part in map(str, error["loc"]) if part != "[key]")
            cause = error.get("ctx", {}).get("error", "is missing or unknown; correct it")
            return self.note(given, f"is left out, as its `{key}`: {cause}")
        if not name or name in self.hosts:
            return self.note(given, f"is left out, as its name would be `{name}`; rename it")
        if len(self.hosts) == MAX_HOSTS:
            message = f"this has over {MAX_HOSTS:,} hosts; import a part of it"
            raise SpecError([Problem(Position(self.file, 1), message)])
        self.hosts[name] = settings
        return None

    def require_a_host(self) -> None:
        if not self.hosts:
            message = "this has no host that fleetspec can reach by SSH; add one, or name another"
            raise SpecError([Problem(Position(self.file, 1), message), *self.notes])


def spec_name(given: str, also: str = "") -> str:
    return re.sub(rf"[^a-z0-9_{also}-]+", "-", given.lower()).strip("-_.")[:63]


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        filled = ((key, _as_text(each)) for key, each in value.items() if each is not None)
        return {key: each for key, each in filled if each != {}}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
