"""pyinfra, embedded so that each host runs its deploys at its own pace.

pyinfra's own runner holds all hosts at each operation and has no waves. Its state here is
"executing" from the start, which makes each operation run as soon as a deploy calls it.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, TypeVar

import gevent.pool
import pyinfra
from pyinfra.api.config import Config
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host as PyinfraHost
from pyinfra.api.inventory import Inventory
from pyinfra.api.state import State, StateStage
from pyinfra.context import ctx_config, ctx_host, ctx_state

from fleetspec.engine.connector import FleetConnector
from fleetspec.resources import shipped
from fleetspec.rollout.target import Target
from fleetspec.ssh.errors import HostError

DEPLOYS = ("packages", "storage", "artifacts", "units", "release", "finish")
PARALLEL = 64

Item = TypeVar("Item")


class _Inventory(Inventory):
    def make_hosts_and_groups(self, names: Any, groups: Any) -> None:
        self.hosts = {name: PyinfraHost(name, self, [], FleetConnector) for name in names}


def start(names: list[str]) -> dict[str, PyinfraHost]:
    """pyinfra's state is process-wide, so a process does this once."""
    pyinfra.logger.addHandler(logging.NullHandler())
    pyinfra.logger.propagate = False
    inventory = _Inventory((names, {}))  # type: ignore[no-untyped-call]
    config = Config(PARALLEL=1)  # type: ignore[no-untyped-call]
    state = State(inventory, config, check_for_changes=False)
    state.set_stage(StateStage.Execute)
    state.is_executing = True
    ctx_state.set(state)  # type: ignore[no-untyped-call]
    return inventory.hosts


def in_parallel(work: Callable[[Item], None], items: Iterable[Item]) -> None:
    pool = gevent.pool.Pool(PARALLEL)
    gevent.joinall([pool.spawn(work, item) for item in items], raise_error=True)


def deploy(target: Target) -> None:
    host = target.pyinfra_host
    host.connector_data["target"] = target
    with ctx_host.use(host), ctx_config.use(host.state.config):
        for name in DEPLOYS:
            try:
                exec(_compiled(name), {"__name__": f"deploys.{name}"})
            except PyinfraError as error:
                cause = target.connector.complaint or error
                raise HostError(
                    target.name, f"{name}: {cause}; mend that, then apply again"
                ) from None


@functools.cache
def _compiled(name: str) -> CodeType:
    path = shipped("deploys") / f"{name}.py"
    return compile(path.read_text(), path, "exec")
