"""`agent exec`, `shell`, `cp` and `port-forward`, which work inside an instance."""

import codecs
import contextlib
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from fleetspec.cli import display, queries
from fleetspec.cli.options import HERE, FleetPath, argument, option
from fleetspec.cli.queries import InstanceName
from fleetspec.contract import control, workspace
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.client.workspace import Workspace

User = Annotated[
    str,
    option("NAME", "A user of the image, such as root. By default, the agent's.", "--user", "-u"),
]

_CANNOT_RUN = 127
# The guest enforces a timeout. One that lies gets this many more reads.
_READS_AFTER_TIMEOUT = 32
_INSTANCE = r"[a-z0-9][a-z0-9_-]*/[a-z0-9][a-z0-9_-]*"
_REMOTE = re.compile(rf"({_INSTANCE}(?:/.*?)?):(/.*)|({_INSTANCE}(?:/.*)?):(.*)", re.DOTALL)

_Result = TypeVar("_Result")


def exec_(
    name: InstanceName,
    command: Annotated[list[str], argument("-- CMD", "A program and its arguments.")],
    timeout: Annotated[int, option("SECONDS", "The time limit.", min=1, max=queries.PATIENCE)] = 60,
    no_stdin: Annotated[
        bool, typer.Option("--no-stdin", "-n", help="Leave standard input unread.")
    ] = False,
    user: User = "",
    fleet: FleetPath = HERE,
) -> None:
    """Run a command in the agent's VM, and exit with its status.

    It gets standard input unless that is a terminal, and its output streams. A guest from before
    `agent shell` existed takes no input and cuts each output at 1 MiB, until `agent upgrade`.
    """
    from fleetspec.ssh.errors import HostError

    queries.require_text(*command)
    has_input = not no_stdin and sys.stdin is not None and not sys.stdin.isatty()
    try:
        ending = _within(fleet, name, user, lambda at: _run(at, command, timeout, stdin=has_input))
    except HostError as error:
        if workspace.OLD_GUEST not in str(error) or user:
            raise
        if has_input:
            display.warn(f"{name} gets no standard input, as it {workspace.OLD_GUEST}")
        ending = _run_in_old_guest(fleet, name, command, timeout)
    if ending.timed_out:
        raise FleetspecError(f"{name}: the command was killed after {timeout}s; raise --timeout")
    raise typer.Exit(ending.status)


def shell(name: InstanceName, user: User = "", fleet: FleetPath = HERE) -> None:
    """Open a shell in the agent's VM, and exit with its status. Ctrl-] closes it.

    The instance may sleep while you do not type, and the next key wakes it. As with `ssh`, the
    guest controls your terminal, so use `agent exec` for one that you suspect.
    """
    from fleetspec.cli import terminal

    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("a shell needs a terminal; for a script, use `agent exec ID -- sh`")
    raise typer.Exit(_within(fleet, name, user, terminal.run_shell))


def cp(
    source: Annotated[str, argument("SOURCE", "A local path, or ID:PATH.")],
    destination: Annotated[str, argument("DESTINATION", "ID:PATH, or a local path.")],
    user: User = "",
    fleet: FleetPath = HERE,
) -> None:
    """Copy a file or a tree to or from an instance, as `cp -r` would.

    A file gets its name only once it is whole. Links are copied as links, and permissions without
    setuid, setgid or sticky bits. Devices, pipes and sockets are named and left out, and the
    command then exits 1. A download takes up to 1,000,000 files, 100 deep, and leaves 256 MiB of
    the disk free. Begin a local path with `./` if it looks like ID:PATH.
    """
    from fleetspec.client.copying import Copy

    remote_source, remote_destination = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    if bool(remote_source) == bool(remote_destination):
        raise UsageError("give one local path, and one in an instance as TENANT/AGENT[/KEY]:PATH")
    remote = remote_source or remote_destination
    assert remote is not None
    name, path = remote[1] or remote[3], remote[2] or remote[4] or "."

    def copy(place: "Workspace") -> list[str]:
        work = Copy(place)
        work.download(path, destination) if remote_source else work.upload(source, path)
        return work.skipped

    if skipped := _within(fleet, name, user, copy):
        lines = (f"not copied, as it is a device, pipe or socket: {each!r}" for each in skipped)
        raise FleetspecError("\n".join(lines))


def port_forward(
    name: InstanceName,
    ports: Annotated[
        list[str], argument("[LOCAL:]PORT...", "Ports of the guest. A LOCAL of 0 takes any.")
    ],
    fleet: FleetPath = HERE,
) -> None:
    """Forward TCP ports from this machine's loopback to an instance, until Ctrl-C.

    It also reaches a server on the guest's loopback. A silent connection does not keep the instance
    awake, and goes on once you send more.
    """
    from fleetspec.client.port_forwarding import Forwarder

    def forward(place: "Workspace") -> None:
        place.call("processes", workspace.Processes)  # Any refusal is better told now.
        forwarder = Forwarder(place, display.warn)
        for listener, port in listeners:
            threading.Thread(target=forwarder.serve, args=(listener, port), daemon=True).start()
            print(f"127.0.0.1:{listener.getsockname()[1]} leads to port {port}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()

    listeners = list(map(_listen, ports))
    _within(fleet, name, "", forward)


def _listen(written: str) -> tuple[socket.socket, int]:
    given = re.fullmatch(r"(?:([0-9]{1,5}):)?([1-9][0-9]{0,4})", written)
    if not given or max(int(given[1] or 0), int(given[2])) > 65535:
        raise UsageError(f"{written!r} is not a port; write PORT or LOCAL:PORT, such as 8000:80")
    local = int(given[1] or given[2])
    try:
        return socket.create_server(("127.0.0.1", local)), int(given[2])
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        advice = f"name another, as in 0:{given[2]}"
        raise FleetspecError(f"cannot listen on port {local}: {cause}; {advice}") from None


def _within(fleet: Path, name: str, user: str, work: Callable[["Workspace"], _Result]) -> _Result:
    from fleetspec.client.workspace import Workspace

    queries.require_text(user)
    return queries.with_owner(fleet, name, lambda client: work(Workspace(client, name, user)))


def _run(place: "Workspace", command: list[str], timeout: int, *, stdin: bool) -> workspace.Exit:
    from fleetspec.client.workspace import GuestError, pieces_of
    from fleetspec.contract.workspace import new_id

    own, failures = new_id(), list[Exception]()
    options = {"cwd": None, "terminal": None, "background": False, "keep_awake": None, "tag": None}
    try:
        fields = {"command": command, "env": {}, "stdin": stdin, "timeout": timeout}
        place.call("start", workspace.Process, id=own, **fields, **options)
    except GuestError as error:
        display.warn(error.problem)
        return workspace.Exit(status=_CANNOT_RUN)

    def feed(channel: "Workspace") -> None:
        try:
            channel.feed("process", own, pieces_of(sys.stdin.fileno()))
        except (FleetspecError, OSError) as error:  # A part of the input must not pass for all.
            failures.append(error)
            channel.forget("process", own)

    if stdin:
        threading.Thread(target=feed, args=(place.another(),), daemon=True).start()
    try:
        return _print_output(place, own, timeout)
    except BaseException:
        place.forget("process", own)
        if failures:
            raise failures[0] from None
        raise


def _print_output(place: "Workspace", own: str, timeout: int) -> workspace.Exit:
    deadline, late_reads = time.monotonic() + timeout, 0
    out, err = (codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2))
    for batch, data in place.follow("process", own, passive=False):
        for chunk in batch.chunks(data):
            if chunk.stream == "stderr":
                print(display.inert(err.decode(chunk.data)), end="", file=sys.stderr, flush=True)
            else:  # A character may lie across two chunks.
                whole = out.decode(chunk.data).encode() if sys.stdout.isatty() else chunk.data
                display.write_output(whole)
        if batch.exit:
            return batch.exit
        if (late_reads := late_reads + (time.monotonic() > deadline)) > _READS_AFTER_TIMEOUT:
            break
    place.forget("process", own)
    return workspace.Exit(status=1, timed_out=True)


def _run_in_old_guest(fleet: Path, name: str, command: list[str], timeout: int) -> workspace.Exit:
    request = control.Exec(instance=name, command=tuple(command), timeout=timeout)
    result = queries.ask_owner(fleet, name, control.EXEC, request)
    display.write_output(result.stdout)
    sys.stderr.write(display.inert(result.stderr.decode(errors="replace")))
    if result.truncated:
        display.warn(f"{name}: the output was cut at 1MiB, as it {workspace.OLD_GUEST}")
    return workspace.Exit(status=result.status, timed_out=result.timed_out)
