"""The addresses of services and of the fleet's hosts, which wide egress rules must not open.

One table serves every VM. Its names come from the spec, so no guest can grow it or empty it.
"""

import asyncio
import time
from collections import defaultdict
from concurrent.futures import Future

from fleetspec.policy.egress import Address, Allowed
from fleetspec.scheduler.network import names

_SERVICE_SECONDS, _HOST_SECONDS = 10, 300
# A name server may give only some of a name's addresses at each lookup.
_REMEMBER_SECONDS = 3600


class _Name:
    def __init__(self) -> None:
        self.seen: dict[Address, float] | None = {}
        self.answered_at = float("-inf")
        self._lookup: Future[None] | None = None

    async def look_up(self, name: str) -> None:
        if self._lookup is None or self._lookup.done():
            self._lookup = names.threads().submit(self._ask, name)
        await asyncio.shield(asyncio.wrap_future(self._lookup))

    def _ask(self, name: str) -> None:
        found, now = names.ask_host(name), time.monotonic()
        known = self.seen or {}
        if found is None:
            self.seen = known or None
        else:
            recent = {address: at for address, at in known.items() if now - at < _REMEMBER_SECONDS}
            self.seen = recent | dict.fromkeys(found, now)
        self.answered_at = now


_table: defaultdict[str, _Name] = defaultdict(_Name)


def addresses(name: str) -> list[Address] | None:
    """Return a name's addresses, or None if the resolver failed and has never returned any."""
    seen = _table[name].seen
    return None if seen is None else list(seen)


def stale(allowed: Allowed, port: int) -> list[str]:
    """Return the names to look up before a connection to this port is judged."""
    ages = dict.fromkeys(allowed.host_names(port), _HOST_SECONDS)
    ages |= dict.fromkeys(allowed.service_names(port), _SERVICE_SECONDS)
    now = time.monotonic()
    return [name for name, age in ages.items() if now - _table[name].answered_at > age]


async def refresh(allowed: Allowed, port: int) -> None:
    await asyncio.gather(*(_table[name].look_up(name) for name in stale(allowed, port)))
