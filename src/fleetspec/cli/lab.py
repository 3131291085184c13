"""`fleetspec lab`: disposable local hosts."""

import enum
import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from fleetspec.cli.display import warn
from fleetspec.cli.options import argument, option

Directory = Annotated[Path, argument("DIR", "The lab's directory.")]


class Kind(enum.StrEnum):
    VM = "vm"
    CONTAINER = "container"


class Distro(enum.StrEnum):
    DEBIAN_13 = "debian-13"
    DEBIAN_12 = "debian-12"


def register(app: typer.Typer) -> None:
    commands = typer.Typer(help="Run disposable hosts on this machine.", no_args_is_help=True)
    for command in (up, ssh, down):
        commands.command()(command)
    app.add_typer(commands, name="lab")


def up(
    directory: Directory,
    hosts: Annotated[int, option("N", "How many hosts.")] = 1,
    kind: Annotated[
        Kind, typer.Option(help="A vm runs agents. A container starts faster, and boots none.")
    ] = Kind.VM,
    distro: Annotated[Distro, typer.Option(help="What the hosts run.")] = Distro.DEBIAN_13,
) -> None:
    """Start bare hosts, and write a fleet for them in DIR.

    A failure removes what the command made. Several labs can run at once.
    """
    from fleetspec import lab

    # These signals then clean up, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    started = lab.up(directory, hosts=hosts, kind=kind.value, distro=distro.value, progress=warn)
    for host in started.hosts:
        print(f"{host.name} is up at {host.address}, port {host.port}")
    print(f"Next: fleetspec apply -f {shlex.quote(str(directory))}")


def ssh(
    directory: Directory,
    host: Annotated[str, argument("HOST", "Such as lab-1.")],
    command: Annotated[
        list[str] | None, argument("[-- CMD...]", "One shell line, or a program and arguments.")
    ] = None,
) -> None:
    """Run a command as root on a lab host, or open a shell there."""
    from fleetspec.lab import access, state

    lab = state.load(directory)
    access.require_alive(lab, host)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp("ssh", access.ssh_command(lab, host, command or []))


def down(directory: Directory) -> None:
    """Remove the lab's hosts and disks, and its fleet unless you edited that.

    Run it also after `kill -9` of `lab up`, or a reboot. It works even if DIR is gone.
    """
    from fleetspec import lab

    kept = lab.down(directory)
    print(f"{directory}: {'no lab is up here' if kept is None else 'the lab is gone'}")
    for path in kept or ():
        print(f"Kept {path}")
