"""The file that says how far this host has followed the fleet's failovers."""

from typing import Any

import msgspec

from fleetspec.contract.record import Record
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

FILE = "failover.json"


class State(Record, frozen=True, kw_only=True):
    format: int = 1
    has_lease: bool = False  # The bucket may have a lease of this host.
    followed: int | None = None  # the serial of the last claim
    takeovers: dict[str, str] = msgspec.field(default_factory=dict)  # the lost host, by unit
    arriving: dict[str, str] = msgspec.field(default_factory=dict)  # those not yet all listed


class Progress:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager, self._path = manager, manager.storage.root / FILE
        try:
            self._adopt(msgspec.json.decode(self._path.read_bytes(), type=State))
        except FileNotFoundError:
            self._adopt(State())
        except ValueError:
            message = f"{self._path} cannot be read, and says what this host took over; put it back"
            raise OperationError("damaged", message) from None

    def commit(self, **changes: Any) -> None:
        """It blocks, so that nothing changes after the caller's last check."""
        if (state := msgspec.structs.replace(self.state, **changes)) != self.state:
            files.replace(self._path, msgspec.json.encode(state))
            self._adopt(state)

    def _adopt(self, state: State) -> None:
        self.state, registry = state, self._manager.registry
        self.arriving_tenants = {unit.partition("/")[0] for unit in state.arriving}
        registry.failovers, registry.takeovers = state.followed or 0, state.takeovers
