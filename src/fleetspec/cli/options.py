"""Options that many commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

HERE = Path(".")


def warn_of_unread_files(path: Path | None) -> Path | None:
    from fleetspec.spec.files import unread_warnings
    from fleetspec.spec.model.document import Document

    for warning in unread_warnings(path, Document.model_fields) if path else ():
        print(warning, file=sys.stderr)
    return path


FleetPath = Annotated[
    Path,
    typer.Option(
        "-f",
        "--fleet",
        envvar="FLEETSPEC_FLEET",
        metavar="PATH",
        callback=warn_of_unread_files,
        help="The fleet: a YAML file, or a directory of them.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
