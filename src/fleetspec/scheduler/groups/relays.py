"""Gives each running VM the proxies through which its guest reaches stores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.lifecycle.running_vm import RunningVm
from fleetspec.scheduler.stores import locations, naming
from fleetspec.scheduler.stores.records import Store

if TYPE_CHECKING:
    from fleetspec.scheduler.stores.chroma.proxy import Proxy


def chroma_proxy(manager: InstanceManager, store: Store) -> Proxy:
    """Start a proxy. Only a host whose spec has a Chroma store loads its code."""
    from fleetspec.scheduler.stores.chroma.proxy import Proxy

    return Proxy(store, manager.stores.writes, manager.tasks.spawn)


class Relays:
    """A Chroma proxy serves one VM, so a password is of no use in any other."""

    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._proxies: dict[RunningVm, dict[str, Proxy]] = {}

    def ports(self, instance: Instance, vm: RunningVm) -> dict[int, int]:
        """Start and stop the VM's proxies as the release says. See `GroupHooks.relays`."""
        agent, row = instance.declared, instance.row
        # A host that may have been replaced must not write to what another host now owns.
        is_member = self._manager.registry.membership == "member"
        stores = locations.stores(agent, row) if agent and row.group and is_member else []
        chroma = [store for store in stores if store.type == "chroma"]
        # A drill brings its own proxies. Other scratch instances of that kind get none.
        opened = instance.relays if row.reason == "drill" else self._serve(vm, chroma)
        fixed = {store.name: naming.chroma_port(store) for store in chroma}
        return {fixed.get(name, port): port for name, port in opened.items()}

    def _serve(self, vm: RunningVm, stores: list[Store]) -> dict[str, int]:
        if stores and vm not in self._proxies:
            self._proxies[vm] = {}
            vm.process.ended.add_done_callback(lambda _: self._close(vm))
        proxies = self._proxies.get(vm, {})
        for name in proxies.keys() - {store.name for store in stores}:
            proxies.pop(name).close()
        for store in stores:
            if store.name in proxies:
                proxies[store.name].store = store
            else:
                proxies[store.name] = chroma_proxy(self._manager, store)
        return {name: proxy.port for name, proxy in proxies.items()}

    def _close(self, vm: RunningVm) -> None:
        for proxy in self._proxies.pop(vm).values():
            proxy.close()
