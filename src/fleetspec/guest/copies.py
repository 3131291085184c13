"""Lets an agent checkpoint and fork itself, as far as its `self_service` allows.

Both calls raise `gate.NotRun` if the host refuses.
"""

from typing import NamedTuple

from fleetspec.guest import gate


class Fork(NamedTuple):
    id: str  # the fork's
    is_fork: bool


def checkpoint() -> str:
    """Take a checkpoint, and return its id. After a restore to it, this call returns again."""
    return str(gate.ask("/checkpoint")["id"])


def fork() -> Fork:
    """Copy this instance. Like `os.fork`, the call returns in both."""
    answer = gate.ask("/fork")
    return Fork(answer["id"], answer["is_fork"])
