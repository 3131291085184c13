"""An agent's process that ends has lost its memory, although its VM runs on."""

import re
import time

from fleetspec.contract import guest
from fleetspec.scheduler.lifecycle import journal
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run

_ALERT_EVERY_SECONDS = 600
_LOGGED_EXIT = re.compile(r"fleetspec: the agent ended with status (-?\d{1,3}); starting the agent")


async def report(host: Host, instance: Instance, run: Run, exits: tuple[guest.Exit, ...]) -> None:
    if not exits:
        return
    row, cause = instance.row, _describe(exits[-1])
    text = f"memory was lost ({cause}); the agent started again from its disk"
    await host.note(instance, notice=journal.notice(text, row.generation))
    journal.record(host, row, "lose-memory", journal.Entry(cause, "failed"))
    # An agent that keeps crashing must not flood the webhook.
    now = time.monotonic()
    if not row.scratch and now >= run.next_crash_alert:
        run.next_crash_alert = now + _ALERT_EVERY_SECONDS
        host.spawn(host.alerts.send(host.release, "memory lost", row.name, cause))


def find_in_log(host: Host, instance: Instance, run: Run, log: str) -> None:
    """A supervisor of revision 0 tells of an exit only in the agent's log."""

    async def report_later(status: int) -> None:
        async with instance.changing():
            await report(host, instance, run, (guest.Exit(status=status),))

    if run.revision == 0 and (statuses := _LOGGED_EXIT.findall(log)):
        host.spawn(report_later(int(statuses[-1])))


def _describe(ending: guest.Exit) -> str:
    if ending.out_of_memory:
        return "the agent's process ran out of memory; raise its `memory`"
    how = f"by signal {-ending.status}" if ending.status < 0 else f"with status {ending.status}"
    return f"the agent's process ended {how}; see `fleetspec agent logs`"
