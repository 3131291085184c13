"""Applies the release's egress and rate limits to a running VM."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.stores import locations
from fleetspec.scheduler.system.errors import logged

if TYPE_CHECKING:
    from fleetspec.scheduler.lifecycle.manager import InstanceManager

log = logging.getLogger(__name__)


async def apply(manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
    """Set a VM's rates and open its egress, before its agent is thawed. It may be repeated."""
    vm.has_egress = True  # This comes first, so that a reload during the wait below updates it.
    _allow(manager, instance, vm)
    await vm.limit(instance.agent.config.limits)


def update(manager: InstanceManager, instance: Instance) -> None:
    """Apply a new release to an instance's VM, if that has its egress already."""
    if (vm := instance.vm) and vm.has_egress:
        with logged(log):
            _allow(manager, instance, vm)
        manager.tasks.spawn(_limit_later(manager, instance, vm))


def hand_over(manager: InstanceManager) -> None:
    """Keep guests' open connections for the next scheduler. This one must exit right after."""
    for instance in manager.registry.running():
        if vm := instance.vm:
            try:
                vm.egress.park(vm.ticket, vm.jail.shelter)
            except OSError as error:
                log.warning("the connections of %s are reset: %s", instance.row.name, error)


def _allow(manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
    vm.egress.relayed = manager.hooks.groups.relays(instance, vm)
    row, agent = instance.row, instance.declared
    services = agent.config.services.values() if agent else ()
    destinations: tuple[str, ...] = ()
    if agent and manager.registry.membership == "member":
        egress = () if row.reason == "drill" or row.sandboxed else agent.config.egress
        destinations = (*egress, *locations.destinations(agent, row))
    vm.egress.allow(row.name, destinations, services, manager.release.host.fleet_addresses)


async def _limit_later(manager: InstanceManager, instance: Instance, vm: RunningVm) -> None:
    agent = instance.declared
    if agent and (instance.is_locked or agent.config.limits != vm.memory.template.limits):
        async with manager.lock(instance):
            if instance.vm is vm:
                await vm.limit(instance.agent.config.limits)
