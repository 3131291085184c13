"""Named points in an operation at which a test can make the scheduler fail, stall or crash."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

handlers: list[Callable[[str], None]] = []  # Only tests add to this.


def reach(name: str) -> None:
    log.debug("step %s", name)
    for handler in handlers:
        handler(name)
