"""Agents' images."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from fleetspec.spec.model.base import Many, Section, Table, setting
from fleetspec.spec.model.quantities import Flag
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Command,
    CopyTarget,
    EnvName,
    GuestPath,
    LocalPath,
    Mirror,
    Text,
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
        r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,511}(?:@sha256:[0-9a-f]{64})?"
        r"|(?:[./~]|(?:docker|oci)-archive:)[^\x00-\x1f\x7f]{1,1023}",
        "image reference",
        "write REGISTRY/NAME:TAG, or an archive's path as ./NAME.tar",
        echo=False,
    ),
]
Login = Annotated[
    str, matching(r"[!-9;-~]{1,256}", "user name", "write it without `:` or spaces", echo=False)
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
    revision: Text = setting("", "Any text. Change it to rebuild with the newest packages.")


class Registry(Section):
    """How to reach an image's registry. The default login is docker's or podman's."""

    username: Login | None = setting(None, "The user to log in as.")
    password: Secret | None = setting(None, "That user's password or token.")
    ca: LocalPath | None = setting(None, "A private authority's certificate, in PEM.")
    insecure: Flag = setting(False, "Allow plain HTTP and any certificate, as on loopback.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("needs `username` and `password` together; give both or neither")
        if self.ca and self.insecure:
            raise ValueError("has a `ca` that `insecure` would ignore; keep one")
        return self


class Image(Section):
    """An agent's read-only file system, from either `debian` or `oci`."""

    debian: Debian | None = setting(None, "A build from Debian packages. It needs `command`.")
    oci: OciReference | None = setting(
        None, "A container image: `REGISTRY/NAME:TAG`, or an archive as `./PATH[:TAG]`."
    )
    registry: Registry | None = setting(None, "How to reach the `oci` image's registry.")
    command: Command | None = setting(
        None, "The program that serves HTTP, and its arguments. Replaces ENTRYPOINT and CMD."
    )
    env: Table[EnvName, Text] = setting(
        {}, "Environment variables. An agent's `env` overrides them."
    )
    workdir: GuestPath | None = setting(
        None, "Where the command starts. By default a container image's WORKDIR, or `/`."
    )
    start: Literal["fresh", "warm"] = setting(
        "fresh", "`warm` templates hold the agent already running; `fresh` ones stop before it."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.debian is None) == (self.oci is None):
            raise ValueError("needs exactly one source; give either `debian` or `oci`")
        if self.debian and self.registry:
            raise ValueError("is built from `debian`, which uses no `registry`; remove that")
        if self.debian and not self.command:
            raise ValueError("has no `command`; add the one that starts the agent")
        return self
