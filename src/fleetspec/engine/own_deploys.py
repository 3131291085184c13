"""Runs one of a fleet's own pyinfra deploys on a host, or finds out what it would do.

A dry run is a real run in which each command is skipped. So, unlike in `pyinfra --dry`, `_if` and
`did_change()` give the answers that they will give in the apply.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import pyinfra.local
from pyinfra.api.command import FileUploadCommand, PyinfraCommand
from pyinfra.api.exceptions import NestedOperationError, PyinfraError
from pyinfra.api.util import get_file_io, get_file_path
from pyinfra.context import ctx_config, ctx_host

from fleetspec.contract.wording import one_line
from fleetspec.engine import operation_subjects, runner
from fleetspec.engine.connector import FleetConnector
from fleetspec.errors import FleetspecError
from fleetspec.spec.fleet import Deploy
from fleetspec.ssh.errors import HostError, UnreachableError

_ORDERING = {"_run_once": False, "_serial": False, "_parallel": runner.PARALLEL}  # the defaults


class BlockedError(HostError):
    """pyinfra refused an operation, which may only need an earlier one to have run."""


@dataclass
class Change:
    """An operation that has commands to run."""

    title: str
    commands: list[PyinfraCommand] = field(default_factory=list)  # only in a dry run


class _Skipped(PyinfraCommand):
    def execute(self, state: Any, host: Any, connector_arguments: Any) -> bool:
        return True


@dataclass
class _Run:
    deploy: Deploy
    report: Callable[[Change], None]
    masked: Callable[[str], str]
    is_dry: bool
    file: str  # the deploy's, or the one that it is including
    current: str = ""  # the title of the latest operation

    @property
    def folder(self) -> str:
        return str(self.deploy.path.parent)

    def place(self, frames: traceback.StackSummary) -> str:
        own = [frame for frame in frames if frame.filename == str(self.deploy.path)]
        return self.deploy.name + (f":{own[-1].lineno}" if own and self.deploy.files else "")

    def watch(self, meta: Any, operation: Any) -> None:
        """pyinfra has made an operation, and is about to run it."""
        generate = operation.command_generator
        # pyinfra records the arguments only of an operation that was given no name.
        subjects = operation_subjects.subjects(generate, self.masked) if meta.args else []
        what = self.masked(" ".join([min(meta.names), *subjects]))  # A cut secret would not match.
        title = self.current = one_line(f"{self.place(traceback.extract_stack())}: {what}")[:200]
        if ordering := [key for key in _ORDERING if meta.global_arguments[key] != _ORDERING[key]]:
            raise FleetspecError(f"`{ordering[0]}` is not carried out; use `rollout` and `batch`")
        if self.is_dry:
            operation.global_arguments["_retries"] = 0
        wrapper = self._skipped if self.is_dry else self._announced
        operation.command_generator = lambda: wrapper(Change(title), generate())

    def _announced(self, change: Change, commands: Iterator[Any]) -> Iterator[Any]:
        for number, command in enumerate(commands):
            if number == 0:
                self.report(change)
            yield command

    def _skipped(self, change: Change, commands: Iterator[Any]) -> Iterator[Any]:
        if (first := next(commands, None)) is not None:
            change.commands.append(first)
            with contextlib.suppress(PyinfraError):  # The rest may depend on the first.
                change.commands.extend(commands)
            self.report(change)
            yield _Skipped()


def describe(connector: FleetConnector, data: Mapping[str, object], group: str) -> None:
    """Give a host its `host.data` and its group."""
    host = connector.host
    host.inventory.host_data[host.name] = dict(data)
    if group not in host.groups:
        host.groups.append(group)
        host.inventory.groups[group].append(host)


def add_secrets(connector: FleetConnector, secrets: Mapping[str, str]) -> None:
    """Add secrets to a host's `host.data`, and mask them in all that is said about it."""
    connector.host.inventory.host_data[connector.host.name].update(secrets)
    # An error such as KeyError quotes its value with escapes.
    connector.secrets = (*secrets.values(), *(repr(text)[1:-1] for text in secrets.values()))


def run(
    connector: FleetConnector,
    deploy: Deploy,
    report: Callable[[Change], None],
    *,
    dry: bool,
    stopped_by: tuple[type[Exception], ...] = (),
) -> None:
    """Raise HostError if the deploy fails. `report` may raise one of `stopped_by` to end it."""
    host, running = connector.host, _Run(deploy, report, connector.masked, dry, str(deploy.path))
    pyinfra.local.include = _include  # The stock one works only under the stock command.
    if deploy.files and running.folder not in sys.path:
        sys.path.append(running.folder)
    host.connector_data[runner.OWN_DEPLOY] = running
    connector.last_error = ""
    try:
        with ctx_host.use(host), ctx_config.use(host.state.config.copy()):
            _execute(running.file)
    except stopped_by:
        raise
    except (Exception, SystemExit) as error:
        raise _explained(connector, running, error) from None
    finally:
        del host.connector_data[runner.OWN_DEPLOY]


def uploads(change: Change) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file that a pending operation would upload."""
    for command in change.commands:
        if isinstance(command, FileUploadCommand):
            with get_file_io(command.src) as source:
                content = source.read()
            yield command.dest, content.encode() if isinstance(content, str) else content


def _include(filename: str, data: dict[str, Any] | None = None) -> None:
    host = ctx_host.get()  # type: ignore[no-untyped-call]
    running = host.connector_data[runner.OWN_DEPLOY]
    outer, running.file = running.file, get_file_path(host.state, filename)
    try:
        with host.deploy(filename, None, data, in_deploy=False):
            _execute(running.file)
    finally:
        running.file = outer


def _execute(file: str) -> None:
    exec(_compiled(file), {"__file__": file, "__name__": "deploy"})


@functools.cache
def _compiled(file: str) -> CodeType:
    return compile(Path(file).read_bytes(), file, "exec")


def _explained(connector: FleetConnector, running: _Run, error: BaseException) -> HostError:
    name, place = connector.host.name, running.place(traceback.extract_tb(error.__traceback__))
    kind = HostError
    if isinstance(error, NestedOperationError):
        problem = f"{running.current} failed: {connector.last_error or 'it raised an error'}"
    elif isinstance(error, HostError):
        kind = UnreachableError if isinstance(error, UnreachableError) else HostError
        return kind(name, connector.masked(f"deploy {place}: {error.problem}"))
    elif isinstance(error, FleetspecError):
        cause = str(error) or type(error).__name__
        return HostError(name, connector.masked(f"deploy {place}: {cause}"))
    elif isinstance(error, PyinfraError):
        kind, problem = BlockedError, f"{place}: {connector.last_error or error}"
    else:
        problem = f"{place}: {type(error).__name__}: {error}"
    return kind(name, f"deploy {one_line(connector.masked(problem))}; fix that, and run this again")
