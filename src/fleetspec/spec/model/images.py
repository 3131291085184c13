"""Agents' images."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from fleetspec.spec.model.base import Many, Section, Table, setting
from fleetspec.spec.model.words import (
    Command,
    CopyTarget,
    GuestPath,
    LocalPath,
    Mirror,
    Text,
    Variable,
    matching,
)

Package = Annotated[
    str,
    matching(
        r"[a-z0-9][a-z0-9+.-]+(?:=[A-Za-z0-9.+:~-]+)?", "package name", "list each one separately"
    ),
]
Suite = Annotated[str, matching(r"[a-z][a-z-]{1,31}", "suite", "write a name such as trixie")]
OciReference = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,511}(?:@sha256:[0-9a-f]{64})?",
        "image reference",
        "write REGISTRY/NAME:TAG",
        echo=False,
    ),
]


class Debian(Section):
    """An image built from Debian packages and local files."""

    packages: Many[Package] = setting([], "Packages to install.")
    files: Table[LocalPath, CopyTarget] = setting(
        {},
        "Local files or directories, each with its path in the image. A final `/` means inside.",
        alias="copy",
    )
    suite: Suite = setting("trixie", "The Debian release.")
    mirror: Mirror | None = setting(None, "The Debian mirror to build from.")
    revision: Text = setting(
        "", "Free text. Change it to rebuild from the mirror's current packages."
    )


class Image(Section):
    """An agent's read-only file system, from either `debian` or `oci`."""

    debian: Debian | None = setting(None, "A recipe. It needs `command`.")
    oci: OciReference | None = setting(None, "A container image.", pending=True)
    command: Command | None = setting(None, "The program that serves HTTP, and its arguments.")
    env: Table[Variable, Text] = setting({}, "Environment variables. An agent's override them.")
    workdir: GuestPath = setting("/", "Where the command starts.")
    start: Literal["fresh", "warm"] = setting(
        "fresh", "`warm` templates hold the agent already running; `fresh` ones stop before it."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.debian is None) == (self.oci is None):
            raise ValueError("needs exactly one source; give either `debian` or `oci`")
        if self.debian and not self.command:
            raise ValueError("has no `command`; add the one that starts the agent")
        return self
