"""Tells whether an operator holds this host's lock."""

import fcntl

from fleetspec.contract import layout


def holder() -> bytes | None:
    """Return a token that differs for each apply, or None if none is running."""
    try:
        with open(layout.APPLY_LOCK, "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock.read()
    except FileNotFoundError:
        pass
    return None
