"""A plan as a document: what `plan --json` prints and `plan --out` saves. It holds no secret."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from fleetspec.contract.record import Record
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError
from fleetspec.planning.hostplan import HostPlan

FORMAT = 1
MAX_BYTES = 64 * 2**20
AGAIN = "make a new one with `fleetspec plan --out FILE`"


class _Header(Record, frozen=True, kw_only=True):
    kind: Literal["fleetspec-plan"]
    format: int


class Plan(_Header, frozen=True, kw_only=True):
    fleet: str
    spec: str  # a digest of what the spec asks of every host
    groups: tuple[str, ...]  # as given to --group
    limit: tuple[str, ...] = ()  # as given to --limit
    waves: tuple[tuple[str, ...], ...]
    hosts: dict[str, HostPlan]


def encode(plan: Plan) -> bytes:
    return msgspec.json.format(msgspec.json.encode(plan)) + b"\n"


def require_writable(path: Path) -> None:
    with _draft_of(path) as draft:
        if draft != path:
            draft.touch()


def write(plan: Plan, path: Path) -> None:
    with _draft_of(path) as draft:
        draft.write_bytes(encode(plan))
        if draft != path:
            draft.replace(path)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, or `path` itself if it is a device or a pipe."""
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {path} (Is a directory); name another file")
        if path.is_file() and path.stat().st_size and b"fleetspec-plan" not in _head(path):
            raise UsageError(f"{path} exists and is not a plan; name another file")
        if path.exists() and not path.is_file():
            yield path
            return
        draft = path.with_name(f".fleetspec-plan.{os.getpid()}")
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); name another file") from None


def read(path: Path) -> Plan:
    try:
        data = _head(path, MAX_BYTES + 1).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        hint = "name a fleet with -f" if path.is_dir() else AGAIN
        raise UsageError(f"cannot read the plan {path} ({error.strerror}); {hint}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES >> 20}MiB, so it is no plan; {AGAIN}")
    try:
        found = msgspec.json.decode(data, type=_Header).format
        if found > FORMAT:
            raise UsageError(f"{path} is a plan of format {found}; upgrade fleetspec, or {AGAIN}")
        return msgspec.json.decode(data, type=Plan)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        hint = "name a fleet with -f" if path.suffix in (".yaml", ".yml") else AGAIN
        raise UsageError(f"{path} is not a saved plan, or is damaged; {hint}") from None


def _head(path: Path, size: int = 200) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def staleness(saved: HostPlan, now: HostPlan) -> str | None:
    """Say why the saved plan no longer holds. A host that has its release may still finish."""
    if saved.errors:
        return f"it could not be planned when the plan was saved; {AGAIN}"
    if now.switch and now.before != saved.before:
        return f"it has neither what the plan found nor what the plan makes; {AGAIN}"
    unplanned = now.effects - saved.effects if now.switch else set()
    unplanned -= {f"secret {path}" for path in saved.secrets_not_compared}
    unplanned |= {f"deploy {title}" for title in now.deploys if title not in saved.deploys}
    unplanned |= {f"destroy {name}" for name in now.destroys if name not in saved.destroys}
    unplanned |= {f"expire {name}" for name in set(now.expires).difference(saved.expires)}
    unplanned |= {
        f"prune {counted(count, 'checkpoint')} of {name}"
        for name, count in now.prunes.items()
        if count > saved.prunes.get(name, 0) and name not in saved.expires
    }
    unplanned |= {line for line in now.moves if line.startswith("move") and not saved.moves}
    if unplanned:
        return f"the plan does not have `{min(unplanned)}`, which is now needed; {AGAIN}"
    return None
