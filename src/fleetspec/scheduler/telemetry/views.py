"""What telemetry may read of the lifecycle, which is a layer above it."""

from collections.abc import Mapping
from typing import Protocol

from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system.release import Agent, Release
from fleetspec.scheduler.system.storage import Storage


class InstanceView(Protocol):
    awaited: set[str]

    @property
    def row(self) -> InstanceRow: ...

    @property
    def declared(self) -> Agent | None: ...

    @property
    def is_running(self) -> bool: ...

    @property
    def working_requests(self) -> int: ...


class RegistryView(Protocol):
    storage: Storage
    database: Database
    release: Release

    @property
    def loaded(self) -> Mapping[str, InstanceView]: ...
