"""Debian root file systems, made by mmdebstrap."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from fleetspec.images import apt, tools

_WITHOUT_DOCUMENTATION = (
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*",
    "path-include=/usr/share/man/man[1-9]",
)
_APT_SETTINGS = "etc/apt/apt.conf.d/99builder"
FORGET_THE_BUILDER = (
    f'cd "$1" && rm -f etc/hostname etc/resolv.conf etc/apt/sources.list {_APT_SETTINGS}'
)


def mode() -> str:
    # As root, `unshare` keeps the build's mounts in a namespace that ends with it.
    return f"--mode={'unshare' if os.geteuid() == 0 else 'auto'}"


def install(
    target: Path,
    *,
    suite: str,
    mirror: str | None,
    packages: Sequence[str],
    doing: str,
    variant: str = "essential",
    options: Sequence[str] = (),
) -> None:
    """Install a system into `target`: a tar if it is named so, else a directory."""
    options = (
        mode(),
        f"--variant={variant}",
        *(f"--dpkgopt={option}" for option in _WITHOUT_DOCUMENTATION),
        *options,
        f"--customize-hook={FORGET_THE_BUILDER}",
    )
    _mmdebstrap(target, suite, mirror, packages, doing, *options)


def extract(
    target: Path, *, suite: str, mirror: str | None, packages: Sequence[str], doing: str, hook: str
) -> None:
    """Unpack packages and their dependencies. None of their scripts run, so it needs no root."""
    options = ("--mode=chrootless", "--skip=check/chrootless", "--variant=extract")
    _mmdebstrap(target, suite, mirror, packages, doing, *options, f"--extract-hook={hook}")


def _mmdebstrap(
    target: Path, suite: str, mirror: str | None, packages: Sequence[str], doing: str, *options: str
) -> None:
    tools.require("mmdebstrap", "apt-config")
    # In a file, because a proxy's address may hold a password.
    settings = target.parent / "apt.conf"
    settings.write_text(apt.inherited_settings())
    tools.run(
        "mmdebstrap",
        "--architectures=amd64",
        # Unlike --aptopt, this reads the file outside the user namespace, where it is readable.
        f"--setup-hook=upload {shlex.quote(str(settings))} /{_APT_SETTINGS}",
        *([f"--keyring={apt.DEBIAN_KEYRING}"] if apt.DEBIAN_KEYRING.exists() else []),
        *(f"--include={package}" for package in packages),
        *options,
        "--",
        suite,
        target,
        *apt.sources(suite, mirror),
        doing=doing,
        remedy="check the package names, the suite and the mirror",
        # With this set, mmdebstrap would change the times that .pyc files are checked against.
        env={name: value for name, value in os.environ.items() if name != "SOURCE_DATE_EPOCH"},
    )
