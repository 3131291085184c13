"""Refuses a PostgreSQL server on which one agent could reach another's data."""

import asyncio
import time

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.postgres.sessions import Session
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import describe

# Trying logins takes several connections and leaves a line in the server's log.
_RECHECK_SECONDS = 3600
_passed_until: dict[probe.Endpoint, float] = {}


async def require(session: Session, store: Store) -> None:
    """Raises `Unsafe` unless the server isolates agents. `session` must be the operator's."""
    if await session.fetchval(probe.PUBLIC_MAY_CREATE):
        raise probe.Unsafe(probe.OPEN_SCHEMA)
    endpoint = naming.endpoint(store)
    if time.monotonic() >= _passed_until.get(endpoint, 0):
        operator = await session.fetchval("SELECT session_user")
        try:
            await asyncio.to_thread(probe.require_passwords, endpoint, naming.user(store), operator)
        except OSError as error:
            message = f"PostgreSQL's logins could not be checked: {describe(error)}; try again"
            raise DriverError("unavailable", message) from None
        _passed_until[endpoint] = time.monotonic() + _RECHECK_SECONDS
