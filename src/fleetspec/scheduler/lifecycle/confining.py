"""What a running VM may reach and how fast, kept in line with today's spec."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from fleetspec.contract import guest, layout
from fleetspec.contract.control import Exec
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.run import Run
from fleetspec.scheduler.system.refusal import Refused
from fleetspec.scheduler.system.release import Release

log = logging.getLogger(__name__)

# The spare is made once a wake and its first requests are over.
_SPARE_AFTER_SECONDS = 10
_ROUTE_SECONDS = 60
# The supervisor's own, since the agent's image may have no shell.
_BUSYBOX = "/proc/1/root/usr/bin/busybox"
_ROUTES = f"""
{_BUSYBOX} rm -f /etc/resolv.conf
echo nameserver {layout.HOST_ADDRESS} > /etc/resolv.conf
{_BUSYBOX} ip route replace default via {layout.HOST_ADDRESS}
cd /proc/sys/net/ipv6/conf/eth0
echo 1 > disable_ipv6; echo 1 > addr_gen_mode; echo 0 > accept_ra; echo 0 > accept_dad
echo 0 > disable_ipv6
{_BUSYBOX} ip address add {layout.GUEST_LINK6}/64 dev eth0
{_BUSYBOX} ip address add {layout.GUEST_ADDRESS6}/128 dev eth0
{_BUSYBOX} ip -6 route replace default via {layout.HOST_LINK6} dev eth0
"""


def begin(host: Host) -> None:
    """Called once, before any VM is adopted."""

    @contextlib.contextmanager
    def follow(_: Release) -> Iterator[None]:
        yield
        for instance in list(host.in_hand.values()):
            if (run := instance.run) and run.confined:
                try:
                    _allow(host, instance, run)
                except Refused as error:
                    log.error("%s", error)
                host.spawn(_limit_later(host, instance, run))

    host.followers.append(follow)


async def open_up(host: Host, instance: Instance, run: Run) -> None:
    """Set its rates and open its egress, just before the agent is thawed. Safe to repeat."""
    if not run.confined:
        host.spawn(_replace_spare(host, run))
    # First, so that a reload during the wait below finds it.
    run.confined = True
    _allow(host, instance, run)
    await run.limit(host.agent(instance.row).config.limits)


def hand_over(host: Host) -> None:
    """Keep guests' open connections for the next scheduler. This one must exit right after."""
    for instance in list(host.in_hand.values()):
        if run := instance.run:
            try:
                run.egress.park(run.ticket, run.vm.jail.shelter)
            except OSError as error:
                log.warning("the connections of %s are reset: %s", instance.row.name, error)


def _allow(host: Host, instance: Instance, run: Run) -> None:
    destinations = host.destinations(instance.row)
    run.egress.relayed.update(instance.relays.values())
    agent = host.declared(instance.row)
    services = agent.config.services.values() if agent else ()
    run.egress.allow(instance.row.name, destinations, services, host.release.host.fleet_addresses)
    if destinations and not run.pages.template.routed:
        host.spawn(_route(instance, run))


async def _route(instance: Instance, run: Run) -> None:
    """For a guest born before there was egress. The command waits for the agent to be thawed."""
    command = (_BUSYBOX, "sh", "-ec", _ROUTES)
    request = Exec(instance=instance.row.name, command=command, timeout=_ROUTE_SECONDS)
    done = await run.vm.link.call(guest.EXEC, request, _ROUTE_SECONDS)
    if done.status:
        name = instance.row.name
        raise Refused("failed", f"{name} has no route; run `fleetspec agent wake --cold {name}`")
    if instance.run is run:
        run.record_template(routed=True)


async def _limit_later(host: Host, instance: Instance, run: Run) -> None:
    agent = host.declared(instance.row)
    if agent and (instance.is_changing or agent.config.limits != run.pages.template.limits):
        async with instance.changing():
            if instance.run is run:
                await run.limit(host.agent(instance.row).config.limits)


async def _replace_spare(host: Host, run: Run) -> None:
    await asyncio.wait([run.vm.process.ended], timeout=_SPARE_AFTER_SECONDS)
    await host.vmm.prepare_network(host.release.probe.network)
