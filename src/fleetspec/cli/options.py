"""Options that many commands share."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

HERE = Path(".")


def argument(metavar: str, help: str, complete: Callable[..., list[str]] | None = None) -> object:
    return typer.Argument(metavar=metavar, help=help, autocompletion=complete)


def option(metavar: str, help: str, *names: str, **settings: Any) -> object:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


def _check_fleet(context: typer.Context, path: Path | None) -> Path | None:
    if context.resilient_parsing:  # A shell is completing the line.
        return path
    from fleetspec.spec import unread_files

    for warning in unread_files.warnings(path) if path else ():
        print(warning, file=sys.stderr)
    source = context.get_parameter_source("fleet")
    if path == HERE and os.environ.get("FLEETSPEC_URL") and source and source.name != "DEFAULT":
        return Path.cwd()  # Only a fleet that was not named gives way to the URL.
    return path


def _show_what_runs(asked: bool) -> bool:
    if asked and not (logger := logging.getLogger("fleetspec")).handlers:
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("+ %(message)s"))
        logger.setLevel(logging.INFO)
    return asked


def fleet_option(help: str) -> object:
    settings = {"envvar": "FLEETSPEC_FLEET", "callback": _check_fleet}
    return option("PATH", help, "-f", "--fleet", **settings)


FleetPath = Annotated[Path, fleet_option("The fleet: a YAML file, or a directory of them.")]
Limit = Annotated[int, option("N", "Only the newest N.", min=1, max=99_999)]
AsJson = Annotated[bool, flag("--json", "Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", "-v", callback=_show_what_runs, help="Show what runs, on standard error."
    ),
]
