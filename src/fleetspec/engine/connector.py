"""The pyinfra connector for a fleet's hosts, used by `apply` and by `pyinfra @fleetspec/PATH`.

The stock SSH connector accepts unknown host keys, prompts for those of jump hosts, and
uploads through a world-readable temporary file. This one uses fleetspec's own connection.
"""

import contextlib
import functools
import io
import logging
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

import pyinfra
from pyinfra.api.command import StringCommand
from pyinfra.api.exceptions import ConnectError, InventoryError
from pyinfra.api.output import echo
from pyinfra.api.util import get_file_io
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.util import (
    CommandOutput,
    OutputLine,
    extract_control_arguments,
    make_unix_command_for_host,
    write_stdin,
)

from fleetspec.contract.wording import one_line
from fleetspec.errors import FleetspecError
from fleetspec.ssh.errors import HostError, printable

# pyinfra loads every connector whenever it starts, so the rest is imported on use.
if TYPE_CHECKING:
    from fleetspec.spec import Fleet, Host
    from fleetspec.ssh.connection import Connection, Result

log = logging.getLogger(__name__)

COMMAND_SECONDS = 1800
_LONGEST_LOG_LINE = 400


@functools.cache
def fleet_at(path: str) -> "Fleet":
    from fleetspec import spec

    return spec.load(Path(path))


class Lock(Protocol):
    def fenced(self, argv: list[str]) -> list[str]: ...
    def release(self) -> None: ...


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """pyinfra closes the buffer that it has filled, which would discard the bytes."""


class FleetConnector(BaseConnector):
    """Every command runs as root. The argument is the fleet's file or directory."""

    handles_execution = True

    fleet_host: "Host | None" = None
    connection: "Connection"
    lock: Lock | None = None  # while it is set, commands run only if the host still holds it
    last_error = ""  # the end of the last failed command's error output
    secrets: tuple[str, ...] = ()  # of the fleet's own deploys
    upload: IO[bytes] | None = None  # the latest artifact, which is open while it is sent

    @staticmethod
    def make_names_data(name: str | None) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
        from fleetspec.spec.deploys import host_data

        path = name or os.environ.get("FLEETSPEC_FLEET", ".")
        try:
            fleet = fleet_at(path)
        except FleetspecError as error:
            raise InventoryError(str(error)) from None
        for host in fleet.living_hosts:
            yield host.name, {"fleet": path, **host_data(fleet, host)}, [host.group]

    def connect(self) -> None:
        from fleetspec.ssh.connection import Connection

        host = self.fleet_host or fleet_at(self.host.data.fleet).hosts[self.host.name]
        with as_pyinfra_error(ConnectError):
            self.connection = Connection(host)

    def disconnect(self) -> None:
        if self.lock:
            self.lock.release()
        self.connection.close()

    def run(
        self,
        argv: list[str],
        stdin: bytes | IO[bytes] = b"",
        timeout: float = COMMAND_SECONDS,
        connection: "Connection | None" = None,
        shown: str = "",
    ) -> "Result":
        if log.isEnabledFor(logging.INFO):
            is_script = argv[:2] == ["bash", "-c"] and len(argv) > 3
            shown = shown or shlex.join(argv[3:] if is_script else argv)
            log.info("%s: %s", self.host.name, one_line(self.masked(shown))[:_LONGEST_LOG_LINE])
        fenced = self.lock.fenced(argv) if self.lock else argv
        with as_pyinfra_error(OSError):
            result = (connection or self.connection).run(fenced, stdin=stdin, timeout=timeout)
        if result.status:
            lines = self.masked(printable(result.stderr)).splitlines()
            self.last_error = "; ".join(lines[-4:]) or f"exit status {result.status}"
        return result

    def masked(self, text: str) -> str:
        parts = {part for secret in self.secrets for part in (secret, *secret.splitlines())}
        for part in sorted(filter(str.strip, parts), key=len, reverse=True):
            for spelling in (part, shlex.quote(part)[1:-1] if "'" in part else part):
                text = text.replace(spelling, "[secret]")
        return text

    def change(self, argv: list[str], **options: Any) -> str:
        """Run a command that changes the host and must succeed, and return its output."""
        assert self.lock, "only the holder of a host's lock may change the host"
        result = self.run(argv, **options)
        if result.status:
            raise HostError(self.host.name, self.last_error)
        return printable(result.stdout)

    def run_shell_command(
        self,
        command: StringCommand,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> tuple[bool, CommandOutput]:
        control = extract_control_arguments(arguments)  # type: ignore[arg-type]
        shell = arguments.get("_shell_executable") or "sh"
        arguments["_shell_executable"] = "sh" if arguments.get("_sudo_user") else None
        arguments["_sudo"] = bool(arguments.get("_sudo") and arguments.get("_sudo_user"))
        line = make_unix_command_for_host(self.state, self.host, command, **arguments)
        if print_input:
            echo(f"{self.host.print_prefix}>>> {line}", err=True)
        stdin = _Buffer()
        if control.get("_stdin"):
            write_stdin(control["_stdin"], stdin)  # type: ignore[no-untyped-call]
        timeout = control.get("_timeout") or COMMAND_SECONDS
        argv = [shell, "-c", line.get_raw_value()]
        shown = re.sub(r"(?s)^bash -c '.*' (?=fleetspec-)", "", str(command))
        result = self.run(argv, stdin.getvalue(), timeout, shown=shown)
        lines = [
            OutputLine(name, text)
            for name, data in (("stdout", result.stdout), ("stderr", result.stderr))
            if data
            for text in data.decode(errors="replace").removesuffix("\n").split("\n")
        ]
        output = CommandOutput(lines)
        if print_output:
            for text in output.output_lines:
                echo(f"{self.host.print_prefix}{text}", err=True)
        return result.status in (control.get("_success_exit_codes") or [0]), output

    def put_file(self, filename_or_io: Any, remote_filename: str, *_: Any, **__: Any) -> bool:
        with get_file_io(filename_or_io) as source:
            data = source.read()
        data = data.encode() if isinstance(data, str) else data
        return self.run(["sh", "-c", 'cat >"$1"', "sh", remote_filename], data).status == 0

    def get_file(self, remote_filename: str, filename_or_io: Any, *_: Any, **__: Any) -> bool:
        result = self.run(["cat", "--", remote_filename])
        if result.status == 0:
            with get_file_io(filename_or_io, "wb") as sink:
                sink.write(result.stdout)
        return result.status == 0


@contextlib.contextmanager
def as_pyinfra_error(kind: type[Exception]) -> Iterator[None]:
    """Convert fleetspec's errors for the stock command, which reports only its own kinds."""
    try:
        yield
    except FleetspecError as error:
        if pyinfra.is_cli:
            raise kind(str(error)) from None
        raise
