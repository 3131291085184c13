"""Options that many commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

HERE = Path(".")


def argument(metavar: str, help: str) -> object:
    return typer.Argument(metavar=metavar, help=help)


def option(metavar: str, help: str, *names: str, **settings: Any) -> object:
    return typer.Option(*names, metavar=metavar, help=help, **settings)


def flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


def _warn_of_unread_files(path: Path | None) -> Path | None:
    from fleetspec.spec.files import unread_warnings
    from fleetspec.spec.model.document import Document

    for warning in unread_warnings(path, Document.model_fields) if path else ():
        print(warning, file=sys.stderr)
    return path


def fleet_option(help: str) -> object:
    settings = {"envvar": "FLEETSPEC_FLEET", "callback": _warn_of_unread_files}
    return option("PATH", help, "-f", "--fleet", **settings)


FleetPath = Annotated[Path, fleet_option("The fleet: a YAML file, or a directory of them.")]
Limit = Annotated[int, option("N", "Only the newest N.", min=1, max=99_999)]
AsJson = Annotated[bool, flag("--json", "Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
