"""The points at which the packages above the lifecycle take part in its operations."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

from fleetspec.contract.actions import Action
from fleetspec.contract.control import Cut
from fleetspec.contract.manifest import Manifest
from fleetspec.contract.transit import BackupStatus, PeerAnswer, PeerQuestion
from fleetspec.scheduler.lifecycle.instance import Instance, LockedInstance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.snapshots.log_files import Batch
from fleetspec.scheduler.snapshots.vault import NO_PAYLOADS, Payloads
from fleetspec.scheduler.state.rows import GroupState, InstanceRow
from fleetspec.scheduler.system.release import Release
from fleetspec.scheduler.system.storage import new_id

Description = dict[str, Any]  # the fields of a manifest that say what a capture achieved


class Participant:
    """An instance's part in a cut. This default is for an instance that acts alone."""

    def __init__(self, cut: Cut | None = None) -> None:
        self.cut = cut

    async def wait_for_all(self) -> None:
        """Wait until every member of the cut has reached the same step."""


ALONE = Participant()


class StoreCapture:
    """The part of a checkpoint that is outside the VM. This default captures nothing."""

    is_abrupt = False  # The agent is frozen without its `quiesce` hook.

    def leave_out(self) -> None:
        """Capture no store. The manifest still names the pins."""

    def connected(self, directory: Path) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    def require_quiet(self, described: Description) -> None:
        """Raise if the agent had to be quiesced and was not."""

    async def fix(self) -> None:
        """Fix a point in each store, while the VM is paused or gone."""

    async def seal(self, snapshot: str, described: Description) -> tuple[Payloads, Description]:
        return NO_PAYLOADS, described


class GroupHooks:
    """What consistency groups add to each operation. These defaults serve a host without any."""

    async def before_start(self, instance: LockedInstance) -> Callable[[], Awaitable[None]] | None:
        """Raise if the pins block a start. The result, once awaited, commits the current pins."""

    def variables(self, instance: Instance) -> dict[str, bytes]:
        """The variables that the guest gets beside its secrets."""
        return {}

    def relays(self, instance: Instance, vm: RunningVm) -> dict[int, int]:
        """The loopback port of a store's proxy, for each port at the guest's gateway address."""
        return {}

    async def before_thaw(self, instance: Instance, vm: RunningVm) -> None:
        """Deliver files to a guest whose agent has not been thawed yet."""

    def lags(self, instance: Instance) -> bool:
        """Whether a running instance needs `catch_up` after a reload."""
        return False

    async def catch_up(self, instance: LockedInstance) -> None:
        """Give a running instance the pins and credentials of the current release."""

    def capture(self, instance: Instance, *, lenient: bool, partial: bool) -> StoreCapture:
        """`lenient` accepts an agent that is not quiesced, and `partial` a store that fails."""
        return StoreCapture()

    def verify(self, manifest: Manifest) -> None:
        """Raise if a file that the checkpoint's pins need is damaged. It blocks."""

    def gaps(self, instance: Instance, manifest: Manifest) -> list[str]:
        """Name the stores that a restore would not take back with the VM."""
        return []

    @contextlib.asynccontextmanager
    async def stage(self, instance: LockedInstance, manifest: Manifest) -> AsyncIterator[str]:
        """Load a checkpoint's stores beside the live data, and yield the token of that stage."""
        yield new_id()

    def restored(self, instance: Instance, manifest: Manifest, token: str) -> GroupState | None:
        """The row's `group`, for the commit that takes the VM back."""
        return instance.row.group

    async def finish_restore(self, instance: LockedInstance) -> None:
        """Switch the stores to a restore that is committed, if there is one."""

    def unseal(self, instance: Instance, manifest: Manifest, directory: Path) -> dict[str, Path]:
        """Write the contents of each store in a checkpoint to a file. It blocks."""
        return {}

    async def before_fork(self, parent: LockedInstance, manifest: Manifest) -> None:
        """Revoke the credentials that the checkpoint's memory holds."""

    async def seed(self, copy: LockedInstance, manifest: Manifest, files: dict[str, Path]) -> None:
        """Give a fork or a drill its own copy of what `unseal` wrote."""

    async def before_erase(self, row: InstanceRow) -> None:
        """Write a tombstone, so that the instance's data is erased even after a crash."""

    async def after_erase(self, row: InstanceRow) -> list[str]:
        """Erase the instance's data, and describe what is left."""
        return []

    async def retry_erasures(self) -> None:
        """Erase what a store still holds of instances that are gone."""


class BackupHooks(Protocol):
    def status(self) -> BackupStatus | None: ...

    async def replicate(self, instance: Instance, action: Action) -> None:
        """Raise unless the bucket has the action and this host still owns the instance."""

    async def replicate_log(self, instance: Instance, batch: Batch, known: int | None) -> None:
        """The same for a batch of its write log. `known` is the last entry that the bucket has."""

    def note_stores(self, instance_id: str, inventory: bytes) -> None:
        """Tell the bucket soon which stores hold its data, in case this host is lost."""

    def note_restore(self) -> None:
        """Back up soon if a failover would otherwise bring back what a restore has undone."""

    async def fetch(self, instance: LockedInstance) -> None:
        """Bring a cold instance's files back to this host."""

    async def before_erase(self, row: InstanceRow) -> None: ...

    async def after_erase(self, row: InstanceRow) -> list[str]: ...


class Hooks:
    def __init__(self) -> None:
        self.groups = GroupHooks()
        self.backup: BackupHooks | None = None
        # Each is called for a new or adopted VM, before it is resumed. Actions listen from here.
        self.vm_started: list[Callable[[Instance, RunningVm], None]] = []
        # Each is called once at a start, when the VMs are adopted and nothing has touched them.
        self.vms_adopted: list[Callable[[], None]] = []
        self.reloaded: list[Callable[[], Awaitable[None]]] = []  # A reload ends by awaiting these.
        self.problems: list[Callable[[], list[str]]] = []  # for `status`
        self.warnings: list[Callable[[], list[str]]] = []
        # Each is awaited once the agents are saved for a reboot or a shutdown.
        self.closed: list[Callable[[], Awaitable[None]]] = []
        self.deadline_moved: list[Callable[[], None]] = []  # `registry.deadline` has changed.
        # It puts a question to another host, on a host that has peers.
        self.ask_peer: Callable[[str, PeerQuestion], Awaitable[PeerAnswer]] | None = None
        # Each is entered before a new release is served, and may refuse it. It is left afterwards.
        self.reload: list[Callable[[Release], contextlib.AbstractContextManager[None]]] = []
