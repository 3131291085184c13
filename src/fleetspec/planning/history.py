"""Records who applied which commit to a host, and tells whether another commit is older."""

import functools
import os
import subprocess
from pathlib import Path

from fleetspec.contract.host import FORMAT, Record
from fleetspec.ssh.control import actor


class Commit(Record, frozen=True, kw_only=True):
    id: str
    time: int
    dirty: bool = False  # the fleet's directory had uncommitted changes

    def __str__(self) -> str:
        return self.id[:12]


class Applied(Record, frozen=True, kw_only=True):
    """Written into a release once it has passed its health gate."""

    format: int = FORMAT
    commit: Commit | None
    actor: str
    at: float  # when it passed, by the host's clock


def _git(directory: Path, *arguments: str) -> tuple[int, str]:
    try:
        result = subprocess.run(
            ["git", "--no-optional-locks", "-C", str(directory), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        return 127, ""
    return result.returncode, result.stdout.decode(errors="replace").strip()


def holder_name() -> str:
    """Return the name under which this process holds hosts' locks."""
    return f"{actor()} (process {os.getpid()})"


def commit_of(directory: Path) -> Commit | None:
    """None for a fleet that git does not track, even inside a repository."""
    status, head = _git(directory, "log", "-1", "--no-show-signature", "--format=%H %ct")
    if status or not _git(directory, "ls-files", "--", ".")[1]:
        return None
    commit, time = head.split()
    dirty = bool(_git(directory, "status", "--porcelain", "--untracked-files=no", "--", ".")[1])
    return Commit(id=commit, time=int(time), dirty=dirty)


@functools.cache
def is_older(directory: Path, ours: Commit, theirs: Commit) -> bool:
    """By ancestry; by commit time where that says nothing, as in a shallow clone."""
    if ours.id == theirs.id:
        return False
    for first, second, older in ((ours, theirs, True), (theirs, ours, False)):
        asked = ("merge-base", "--is-ancestor", "--end-of-options", first.id, second.id)
        if _git(directory, *asked)[0] == 0:
            return older
    return ours.time < theirs.time
