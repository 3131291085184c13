"""Whether an operator holds this host's lock."""

import fcntl

from fleetspec.contract import layout


def holder() -> bytes | None:
    """Differs from one apply to the next. None if there is none."""
    try:
        with open(layout.APPLY_LOCK, "rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock.read()
    except FileNotFoundError:
        pass
    return None
