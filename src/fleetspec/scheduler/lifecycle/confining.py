"""What a running VM may reach, kept in line with today's spec."""

from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run


def begin(host: Host) -> None:
    """Called once, before any VM is adopted."""


async def open_up(host: Host, instance: Instance, run: Run) -> None:
    """Open its egress, just before the agent is thawed. Safe to repeat."""
