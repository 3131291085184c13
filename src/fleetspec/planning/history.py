"""Finds a fleet's commit, and tells whether another commit is older."""

import functools
import os
from pathlib import Path

from fleetspec.contract.host import Commit
from fleetspec.spec.git import GitError, GitMissingError, run_git
from fleetspec.ssh.control import actor


def _git(directory: Path, *arguments: str) -> str | None:
    """Return git's output, or None if git fails or is not installed."""
    try:
        output = run_git("--no-optional-locks", *arguments, cwd=directory)
    except (GitError, GitMissingError):
        return None
    return output.decode(errors="replace").strip()


def holder_name() -> str:
    """Return the name under which this process holds hosts' locks."""
    return f"{actor()} (process {os.getpid()})"


def commit_of(directory: Path) -> Commit | None:
    """Return None for a fleet that git does not track, even inside a repository."""
    head = _git(directory, "log", "-1", "--no-show-signature", "--format=%H %ct")
    if not (head and _git(directory, "ls-files", "--", ".")):
        return None
    commit, time = head.split()
    dirty = bool(_git(directory, "status", "--porcelain", "--untracked-files=no", "--", "."))
    return Commit(id=commit, time=int(time), dirty=dirty)


@functools.cache
def is_older(directory: Path, ours: Commit, theirs: Commit) -> bool:
    """Compare by ancestry, or by commit time where that is unknown, as in a shallow clone."""
    if ours.id == theirs.id:
        return False
    for first, second, older in ((ours, theirs, True), (theirs, ours, False)):
        asked = ("merge-base", "--is-ancestor", "--end-of-options", first.id, second.id)
        if _git(directory, *asked) is not None:
            return older
    return ours.time < theirs.time
