"""What `plan` says about Debian packages that are behind the mirror.

A plan must not depend on the mirror. So the question has a time limit, its answer is kept for some
hours, and a failure is only a notice.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from fleetspec.contract.host import fingerprint
from fleetspec.contract.record import Record
from fleetspec.contract.wording import counted
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, cache, guest, packages
from fleetspec.images.packages import PackageSet, Pins
from fleetspec.spec.fleet import Fleet
from fleetspec.spec.problems import abridged

PATIENCE_SECONDS = 10.0
ANSWER_LIFETIME = 6 * 3600
FAILURE_LIFETIME = 3600


class _Answer(Record, frozen=True, kw_only=True):
    at: float
    behind: dict[str, list[str]]  # the packages that have a later version, by the key of their set
    failure: str = ""  # why `behind` may be incomplete


def notices(fleet: Fleet, recorded: Pins) -> list[str]:
    """Describe the lock's package sets that are behind their mirror, each with the next step."""
    pins = packages.held(fleet, recorded)
    found: list[str] = []
    by_source: defaultdict[tuple[str, str | None], list[PackageSet]] = defaultdict(list)
    for each in packages.package_sets(fleet):
        if each.is_unrecorded(pins):
            found.append(f"the lock lacks the package versions of {each.subject}; {each.remedy}")
        elif packages.versions(pins, each.key):
            by_source[each.suite, each.mirror].append(each)
    deadline, failures = time.monotonic() + PATIENCE_SECONDS, []
    for source, sets in by_source.items():
        answer = _answer(*source, {each.key: each.movable(pins) for each in sets}, deadline)
        found += (_behind(each, names) for each in sets if (names := answer.behind.get(each.key)))
        failures += [answer.failure] if answer.failure else []
    return found + [f"could not check for Debian updates: {why}" for why in dict.fromkeys(failures)]


def _behind(each: PackageSet, names: Sequence[str]) -> str:
    others = [name for name in names if name != guest.KERNEL_PACKAGE]
    listed = abridged(["the kernel", *others] if len(others) < len(names) else others, 3)
    count = counted(len(names), "Debian package")
    return f"{each.subject} is behind the mirror in {count} ({listed}); {each.remedy}"


def _answer(suite: str, mirror: str | None, sets: Mapping[str, Pins], deadline: float) -> _Answer:
    if not apt.is_installed():
        failure = "this machine has no apt; `fleetspec build` checks on one that has"
        return _Answer(at=time.time(), behind={}, failure=failure)
    file = cache.root() / "updates" / f"{fingerprint((suite, apt.url_of(mirror), sets))}.json"
    if kept := _kept(file):
        return kept
    answer = _ask(suite, mirror, sets, deadline)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(answer))
    return answer


def _kept(file: Path) -> _Answer | None:
    try:
        kept = msgspec.json.decode(file.read_bytes(), type=_Answer)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    lifetime = FAILURE_LIFETIME if kept.failure else ANSWER_LIFETIME
    return kept if 0 <= time.time() - kept.at < lifetime else None


def _ask(suite: str, mirror: str | None, sets: Mapping[str, Pins], deadline: float) -> _Answer:
    behind: dict[str, list[str]] = {key: [] for key in sets}
    failure = ""
    try:
        with contextlib.closing(apt.indexes(suite, mirror, deadline)) as indexes:
            for index in indexes:
                for key, versions in sets.items():
                    behind[key] = sorted({*behind[key], *index.newer(versions)})
    except (FleetspecError, OSError):
        is_late = time.monotonic() >= deadline
        cause = f"took over {PATIENCE_SECONDS:g} s" if is_late else "cannot be read"
        failure = f"the mirror of {suite} {cause}; check the network, and the mirror's address"
    return _Answer(at=time.time(), behind=behind, failure=failure)
