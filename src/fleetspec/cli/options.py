"""Options that many commands share."""

from pathlib import Path
from typing import Annotated

import typer

HERE = Path(".")

FleetPath = Annotated[
    Path,
    typer.Option(
        "-f",
        "--fleet",
        envvar="FLEETSPEC_FLEET",
        metavar="PATH",
        help="The fleet: a YAML file, or a directory of them.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
