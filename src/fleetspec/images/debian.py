"""Debian root file systems, made by mmdebstrap."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fleetspec.errors import FleetspecError
from fleetspec.images import apt, tools
from fleetspec.spec.problems import abridged

_WITHOUT_DOCUMENTATION = (
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*",
    "path-include=/usr/share/man/man[1-9]",
)
_APT_SETTINGS = "etc/apt/apt.conf.d/99builder"
_APT_PREFERENCES = "etc/apt/preferences.d/builder"
FORGET_THE_BUILDER = (
    'cd "$1" && rm -f etc/hostname etc/resolv.conf etc/apt/sources.list '
    f"{_APT_SETTINGS} {_APT_PREFERENCES}"
)


class Locked(NamedTuple):
    """The only packages that a build may install. Without any, it takes the mirror's latest."""

    handle: str  # for `lock --update`
    versions: Mapping[str, str]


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
    locked: Locked | None = None,
) -> None:
    """Install a system into `target`: a tar if it is named so, else a directory."""
    options = (
        mode(),
        f"--variant={variant}",
        *(f"--dpkgopt={option}" for option in _WITHOUT_DOCUMENTATION),
        *options,
        f"--customize-hook={FORGET_THE_BUILDER}",
    )
    _mmdebstrap(target, suite, mirror, packages, locked, doing, *options)


def extract(
    target: Path,
    *,
    suite: str,
    mirror: str | None,
    packages: Sequence[str],
    doing: str,
    hook: str,
    locked: Locked,
) -> None:
    """Unpack packages and their dependencies. None of their scripts run, so it needs no root."""
    options = ("--mode=chrootless", "--skip=check/chrootless", "--variant=extract")
    _mmdebstrap(target, suite, mirror, packages, locked, doing, *options, f"--extract-hook={hook}")


def _mmdebstrap(
    target: Path,
    suite: str,
    mirror: str | None,
    packages: Sequence[str],
    locked: Locked | None,
    doing: str,
    *options: str,
) -> None:
    tools.require("mmdebstrap", "apt-config")
    # In a file, because a proxy's address may hold a password.
    settings = target.parent / "apt.conf"
    settings.write_text(apt.inherited_settings())
    sources, uploads = apt.sources(suite, mirror), {_APT_SETTINGS: settings}
    if locked and locked.versions:
        _require_offered(sources, locked, doing)
        uploads[_APT_PREFERENCES] = target.parent / "preferences"
        uploads[_APT_PREFERENCES].write_text(apt.preferences(locked.versions))
    tools.run(
        "mmdebstrap",
        "--architectures=amd64",
        # Unlike --aptopt, this reads a file outside the user namespace, where it is readable.
        *(f"--setup-hook=upload {shlex.quote(str(file))} /{to}" for to, file in uploads.items()),
        *([f"--keyring={apt.DEBIAN_KEYRING}"] if apt.DEBIAN_KEYRING.exists() else []),
        *(f"--include={package}" for package in packages),
        *options,
        "--",
        suite,
        target,
        *sources,
        doing=doing,
        remedy="check the package names, the suite and the mirror",
        # With this set, mmdebstrap would change the times that .pyc files are checked against.
        env={name: value for name, value in os.environ.items() if name != "SOURCE_DATE_EPOCH"},
    )


def _require_offered(sources: Sequence[str], locked: Locked, doing: str) -> None:
    with apt.index(sources) as index:
        gone = [f"{name} {version}" for name, version in index.lacking(locked.versions).items()]
    if gone:
        raise FleetspecError(
            f"cannot {doing}: the mirror no longer has {abridged(gone, 3)}, which fleet.lock "
            f"names; take the current versions with `fleetspec lock --update {locked.handle}`, "
            "or run `fleetspec build --out DIR` on a machine that has built these, and then "
            "`fleetspec apply --artifacts DIR` here"
        )
