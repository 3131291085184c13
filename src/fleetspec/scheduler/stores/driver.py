"""The interface that each store driver implements. `client.Stores` documents the operations."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from fleetspec.contract.control import RefusalCode
from fleetspec.scheduler.stores.records import Captured


class DriverError(Exception):
    """A driver's failure. The worker adds the store's name to the message and removes secrets."""

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.code: RefusalCode = code


class Point(Protocol):
    """A point-in-time view of a driver's stores."""

    async def fix(self, settle: float) -> str | None:
        """Fixes the point in time. Returns a message if the agent has an unfinished write."""

    async def copy(self) -> dict[str, Captured]: ...


class Driver(Protocol):
    """Handles one store, or all of an instance's schemas in one database."""

    def translate_error(self, error: Exception) -> DriverError | None:
        """Translates an error of the client library, or returns None if it is not one."""

    def point(self, files: Mapping[str, Path]) -> AbstractAsyncContextManager[Point]:
        """Connects for a capture. A store that has no entry in `files` is only fingerprinted."""

    async def grant(self, password: str, keep_sessions: bool, mark: str) -> list[str] | None:
        """Returns the extension schemas for the guest's search path, if the store has one."""

    async def erase(self) -> None: ...

    async def stage(self, captures: Mapping[str, Path], token: str) -> None: ...

    async def switch(self, captures: Mapping[str, Path], token: str) -> None: ...

    async def discard(self) -> None: ...
