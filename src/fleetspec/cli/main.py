"""The `fleetspec` command."""

import io
import os
import sys
from typing import Annotated

import typer

from fleetspec import __version__
from fleetspec.cli import (
    action,
    agent,
    authoring,
    console,
    cost,
    doctor,
    explain,
    host,
    images,
    interrupts,
    inventory,
    lab,
    observe,
    provision,
    simulate,
    snapshot,
)
from fleetspec.cli.options import Verbose
from fleetspec.errors import FleetspecError

app = typer.Typer(
    help="Provision Firecracker hosts from a spec, and run agents that sleep when idle.",
    epilog="Exit status: 0 done, 1 failed, 2 bad spec or usage, 3 changes pending, 4 host locked.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (
    *(authoring, explain, inventory, simulate, provision, images),
    *(doctor, observe, console, cost, agent, snapshot, action, host, lab),
):
    commands.register(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fleetspec {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    _: Verbose = False,
) -> None:
    pass


def main() -> None:
    sys.unraisablehook = interrupts.raise_again
    # Names may hold any character, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        app(prog_name="fleetspec")
    except FleetspecError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    except BrokenPipeError:
        # The reader left, as `head` does. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{place}{error.strerror or error}; fix that and run it again", file=sys.stderr)
        sys.exit(1)
