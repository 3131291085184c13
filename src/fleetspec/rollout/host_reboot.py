"""One host's reboot, from the first look at it to the check of its health afterwards."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import Self

import msgspec

from fleetspec.contract import control, layout
from fleetspec.contract.wording import counted
from fleetspec.engine.scripts import script
from fleetspec.policy import compatibility, releases
from fleetspec.rollout import kernel_updates, reboots
from fleetspec.rollout.hostlock import HostLock
from fleetspec.spec import Fleet, Host
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.control import JOURNAL, Control
from fleetspec.ssh.errors import HostError, RefusedError, printable

# The wait for the agents that were awake ends if none has come back for this long.
STALLED_SECONDS = 120
_POLL_SECONDS = 2
_CALL_SECONDS = 900


class HostReboot:
    """It holds the host's lock from `survey` until its block ends, except while the host boots."""

    boot: reboots.Boot
    stakes: reboots.Stakes

    def __init__(self, fleet: Fleet, host: Host, say: Callable[[str, str], None]) -> None:
        """`say` is given the stage and the text of each step."""
        self.host, self.name, self.say = host, host.name, say
        self.updates = kernel_updates.Updates()
        self._fleet = fleet
        self._held = contextlib.ExitStack()
        self._link: tuple[Connection, HostLock] | None = None
        self._were_awake: dict[str, int] = {}  # the generation of each
        self._invocation = b""
        self._mark: reboots.Mark | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()

    def survey(self, *, patch: bool) -> None:
        self.boot = reboots.read_boot(self._connection)
        self._mark = self.boot.mark
        self.stakes = reboots.stakes(self._fleet, self._ask(control.INSTANCES))
        if patch:
            self.updates = kernel_updates.pending(*self._locked())

    @property
    def next_kernel(self) -> str | None:
        return kernel_updates.newest(filter(None, [self.boot.newest_kernel, *self.updates.kernels]))

    @property
    def has_news(self) -> bool:
        """Whether a reboot would put an update to use."""
        has_new_kernel = self.next_kernel not in (None, self.boot.kernel)
        return has_new_kernel or self.boot.wants_reboot or bool(self.updates.packages)

    @property
    def keeps_memory(self) -> bool:
        kernel = self.next_kernel
        return kernel is not None and compatibility.kernel_keeps_memory(self.boot.kernel, kernel)

    @property
    def at_stake(self) -> int:
        """How many instances would lose their memory."""
        return 0 if self.keeps_memory else self.stakes.cold_booted + self.stakes.refused

    def mark(self) -> None:
        """Record on the host that its present boot is to end, for a rerun to find."""
        allowed = None if self.at_stake else len(self._stranded())
        self._mark = reboots.Mark(self.boot.id, allowed)
        self._change_mark("mark", msgspec.json.encode(self._mark).decode())

    def unmark(self) -> None:
        self._change_mark("unmark")

    def go_down(self, *, force: bool) -> None:
        """Install the updates that `survey` found, save the agents, and begin the reboot."""
        was_at_stake = self.at_stake
        if self.updates.packages:
            self.say("patch", f"installing {', '.join(self.updates.packages)}")
            kernel_updates.install(*self._locked())
        # Hours may have passed since the survey, and the operator agreed only to what it showed.
        self.boot, self.updates = reboots.read_boot(self._connection), kernel_updates.Updates()
        instances = self._ask(control.INSTANCES)
        self.stakes = reboots.stakes(self._fleet, instances)
        if self.at_stake and not was_at_stake:
            raise HostError(
                self.name,
                f"not rebooted, as the kernel {self.next_kernel} would now cost the memory of "
                f"{counted(self.at_stake, 'instance')}; run the command again to decide",
            )
        self._were_awake = {i.name: i.generation for i in instances if i.pid and i.coherent}
        for line in reboots.put_to_sleep(self._connection, force=force):
            self.say("warning", f"not saved: {line}")
        reboots.begin(self._connection)
        self._disconnect()

    def await_return(self, seconds: float) -> reboots.Boot:
        """Wait for the host, and return its new boot. `boot` is still the earlier one."""
        return reboots.await_return(self.host, self.boot, seconds)

    def check(self) -> None:
        """Raise unless the scheduler serves, and a scratch VM starts, sleeps and wakes."""
        show = ["systemctl", "show", "-p", "InvocationID", layout.SCHEDULER_UNIT]
        standing = self._ask(control.HEALTH).standing
        earlier, self._invocation = self._invocation, self._connection.run(show).stdout
        if earlier and earlier != self._invocation:
            raise HostError(self.name, f"the scheduler died during the soak; see {JOURNAL}")
        if standing != "member":
            raise HostError(self.name, "it runs no agent; `fleetspec status` says why")
        try:
            if self.host.kvm:
                self._ask(control.PROBE)
        except RefusedError as error:
            raise HostError(self.name, f"the probe VM failed: {error.problem}") from None

    def check_agents(self) -> None:
        """Raise if memory was lost against the plan, or if too many agents do not wake again."""
        if stranded := self._stranded():
            problem = (
                f"the memory of {counted(len(stranded), 'sleeper')} cannot run "
                f"({printable(min(stranded.values()))}); undo that, or run "
                f"`fleetspec agent wake --cold --stranded --limit {self.name}`"
            )
            allowed = self._mark.stranded if self._mark else None
            if allowed is not None and len(stranded) > allowed:
                raise HostError(self.name, problem)
            self.say("warning", problem)
        self._await_wakes(stranded)

    def _await_wakes(self, stranded: Collection[str]) -> None:
        expected = {name: n for name, n in self._were_awake.items() if name not in stranded}
        left, deadline = None, 0.0
        while expected:
            found = [each for each in self._ask(control.INSTANCES) if each.name in expected]
            failed = [each for each in found if not each.coherent and each.problem]
            if failed and len(failed) >= releases.FAILED_SHARE * len(expected):
                raise HostError(
                    self.name,
                    f"{len(failed)} of the {len(expected)} instances that were awake did not come "
                    f"back ({printable(failed[0].problem or '')}); see `fleetspec status`",
                )
            back = sum(i.coherent and i.generation > expected[i.name] for i in found)
            if (waiting := len(found) - len(failed) - back) == 0:
                return
            if waiting != left:
                left, deadline = waiting, time.monotonic() + STALLED_SECONDS
            if time.monotonic() > deadline:
                text = f"{waiting} that were awake have not woken; watch `fleetspec status`"
                self.say("warning", text)
                return
            time.sleep(_POLL_SECONDS)

    def _stranded(self) -> dict[str, str]:
        """The sleepers whose memory cannot run on the host, and why."""
        try:
            return self._ask(control.STRANDED)
        except RefusedError as error:
            if error.code != "invalid":
                raise
            return {}  # An earlier scheduler lacks the call, and its host must still be patched.

    @property
    def _connection(self) -> Connection:
        return self._locked()[0]

    def _locked(self) -> tuple[Connection, HostLock]:
        """Connect and lock, also if the connection broke while the host waited for its turn."""
        if self._link is None or not self._link[0].alive:
            self._disconnect()
            connection = self._held.enter_context(Connection(self.host))
            self._link = connection, HostLock(connection)
            self._held.callback(self._link[1].release)
        return self._link

    def _disconnect(self) -> None:
        self._link = None
        self._held.close()

    def _ask(self, call: control.Call[control.Nothing, control.Reply]) -> control.Reply:
        with contextlib.closing(Control(self._connection)) as scheduler:
            return scheduler.call(call, timeout=_CALL_SECONDS)

    def _change_mark(self, *step: str) -> None:
        if (result := self._connection.run(script("reboot", *step))).status:
            problem = f"cannot record its reboot ({printable(result.stderr)}); fix that"
            raise HostError(self.name, f"{problem}, and try again")
