"""What the worker asks of each kind of store. `client.Stores` documents the operations."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from fleetspec.contract.control import RefusalCode
from fleetspec.scheduler.stores.records import Captured


class Fault(Exception):
    """The worker adds the store's name, and removes secrets."""

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.code: RefusalCode = code


class Point(Protocol):
    async def fix(self, settle: float) -> str | None:
        """Says which of the agent's writes is unfinished, if any is."""

    async def copy(self) -> dict[str, Captured]: ...


class Driver(Protocol):
    """For one store, or for all of an instance's schemas in one database."""

    def explain(self, error: Exception) -> Fault | None:
        """For the errors of its library."""

    def point(self, files: Mapping[str, Path]) -> AbstractAsyncContextManager[Point]:
        """A store with no file is only fingerprinted."""

    async def grant(self, password: str, keep_sessions: bool) -> list[str] | None:
        """Returns the extension schemas for the guest's search path, if the store has one."""

    async def fence(self) -> None: ...

    async def erase(self) -> None: ...

    async def stage(self, captures: Mapping[str, Path], token: str) -> None: ...

    async def switch(self, captures: Mapping[str, Path], token: str) -> None: ...

    async def discard(self) -> None: ...
