"""pyinfra, embedded so that each host runs its deploys at its own pace.

pyinfra's own runner holds all hosts at each operation and has no waves. Its state here is
"executing" from the start, which makes each operation run as soon as a deploy calls it.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeVar

import gevent.pool
import pyinfra
from pyinfra.api.config import Config
from pyinfra.api.exceptions import DeployError, PyinfraError
from pyinfra.api.host import Host as PyinfraHost
from pyinfra.api.inventory import Inventory
from pyinfra.api.state import State, StateStage
from pyinfra.context import ctx_config, ctx_host, ctx_inventory, ctx_state

from fleetspec.engine.connector import FleetConnector, as_pyinfra_error
from fleetspec.resources import shipped
from fleetspec.spec import Host
from fleetspec.ssh.errors import HostError

DEPLOYS = ("packages", "storage", "artifacts", "units", "release", "finish")
PARALLEL = 64
OWN_DEPLOY = "own deploy"  # the key in a host's `connector_data`, while one runs

Item = TypeVar("Item")
Value = TypeVar("Value")


class _Inventory(Inventory):
    def make_hosts_and_groups(self, names: Any, groups: Any) -> None:
        self.hosts = {name: PyinfraHost(name, self, [], FleetConnector) for name in names}


class _State(State):
    """Hosts may be in different deploys of the fleet's own, so this asks the current host."""

    @property
    def cwd(self) -> str | None:  # type: ignore[override]
        return getattr(_own_deploy(), "folder", None)

    @property
    def current_exec_filename(self) -> str | None:  # type: ignore[override]
        return getattr(_own_deploy(), "file", None)

    def set_op_data_for_host(self, host: PyinfraHost, op_hash: str, op_data: Any) -> None:
        if running := host.connector_data.get(OWN_DEPLOY):
            running.watch(self.get_op_meta(op_hash), op_data)
        super().set_op_data_for_host(host, op_hash, op_data)


def _own_deploy() -> Any:
    host = ctx_host.get()  # type: ignore[no-untyped-call]
    return host and host.connector_data.get(OWN_DEPLOY)


def start(hosts: list[Host]) -> dict[str, FleetConnector]:
    """Return a connector for each host. pyinfra's state is process-wide, so call this once."""
    pyinfra.logger.addHandler(logging.NullHandler())
    pyinfra.logger.propagate = False
    names = [host.name for host in hosts]
    inventory = _Inventory((names, {}))  # type: ignore[no-untyped-call]
    config = Config(PARALLEL=PARALLEL)  # type: ignore[no-untyped-call]
    state = _State(inventory, config, check_for_changes=False)
    state.set_stage(StateStage.Execute)
    state.is_executing = True
    ctx_state.set(state)  # type: ignore[no-untyped-call]
    ctx_inventory.set(inventory)  # type: ignore[no-untyped-call]
    connectors: dict[str, Any] = {name: inventory.hosts[name].connector for name in names}
    for number, host in enumerate(hosts):
        connectors[host.name].fleet_host = host
        # pyinfra would take all hosts' nth operations for one, and mix their names and settings.
        inventory.hosts[host.name].loop_position.append(number)
    return connectors


def in_parallel(work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    pool = gevent.pool.Pool(PARALLEL)
    greenlets = [pool.spawn(work, item) for item in items]
    gevent.joinall(greenlets, raise_error=True)
    return [greenlet.value for greenlet in greenlets]


def deploy(connector: FleetConnector) -> None:
    """Run every deploy on the connector's host."""
    host = connector.host
    with ctx_host.use(host), ctx_config.use(host.state.config):
        for name in DEPLOYS:
            try:
                exec(_compiled(name), {"__name__": f"deploys.{name}"})
            except PyinfraError as error:
                problem = f"{name}: {connector.last_error or error}; fix that, then apply again"
                connector.change(["true"])  # If the lock is lost, this reports that instead.
                raise HostError(host.name, problem) from None


@contextlib.contextmanager
def deploying() -> Iterator[FleetConnector]:
    """Yield the connector of the host that a deploy is running for."""
    connector = ctx_host.get().connector  # type: ignore[no-untyped-call]
    if not isinstance(connector, FleetConnector):
        raise DeployError("these deploys need a fleet; use @fleetspec/PATH as the inventory")
    with as_pyinfra_error(DeployError):
        yield connector


@functools.cache
def _compiled(name: str) -> CodeType:
    path = shipped("deploys") / f"{name}.py"
    return compile(path.read_text(), path, "exec")
