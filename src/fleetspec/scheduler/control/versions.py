"""Which guest and which Firecracker an instance's memory runs on."""

import functools
from pathlib import Path

from fleetspec.scheduler.lifecycle import templates
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state.rows import InstanceRow


def guest_of(manager: InstanceManager, row: InstanceRow) -> str | None:
    """The guest's artifact. An instance without memory has none: it starts on the host's."""
    if row.state not in ("awake", "asleep") or row.template is None:
        return None
    try:
        return _guest_of_template(manager.storage.templates / row.template)
    except (OSError, ValueError):
        return None  # Its next wake reports the damaged template.


def is_outdated(manager: InstanceManager, row: InstanceRow) -> bool:
    guest, current = guest_of(manager, row), manager.release.host.artifacts
    return guest is not None and (guest, row.firecracker) != (current.guest, current.firecracker)


@functools.lru_cache(maxsize=1024)
def _guest_of_template(directory: Path) -> str:
    return templates.read(directory).guest
