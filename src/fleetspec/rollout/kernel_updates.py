"""Finds and installs the kernel updates that a host's own package mirror offers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fleetspec.engine.scripts import script
from fleetspec.rollout.hostlock import HostLock
from fleetspec.ssh.connection import Connection, Result
from fleetspec.ssh.errors import HostError, printable

_APT_SECONDS = 1800
_LAST_LINES = 5
_IMAGE = re.compile(r"linux-image-(?:unsigned-)?(\d.*?)(?:-unsigned)?(?<!-dbg)")


@dataclass(frozen=True)
class Updates:
    packages: tuple[str, ...] = ()

    @property
    def kernels(self) -> list[str]:
        """The kernels that these packages hold, as `uname -r` names them."""
        return [found[1] for found in map(_IMAGE.fullmatch, self.packages) if found]


def newest(kernels: Iterable[str]) -> str | None:
    """Return the kernel that a boot loader picks unless it is told otherwise."""

    def version(name: str) -> list[object]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    return max(kernels, key=version, default=None)


def pending(connection: Connection, lock: HostLock) -> Updates:
    """Refresh the host's package lists, and ask apt what it would install."""
    said = _apt(connection, lock, "pending", "look for").stdout
    return Updates(tuple(re.findall(r"^Inst (\S+)", printable(said), re.MULTILINE)))


def install(connection: Connection, lock: HostLock) -> None:
    _apt(connection, lock, "patch", "install")


def _apt(connection: Connection, lock: HostLock, step: str, verb: str) -> Result:
    result = connection.run(lock.fenced(script("reboot", step)), timeout=_APT_SECONDS)
    if result.status:
        heading = f"not rebooted, as apt cannot {verb} its kernel updates; fix this, and try again:"
        said = printable(result.stderr or result.stdout).splitlines()[-_LAST_LINES:]
        raise HostError(connection.host.name, "\n  ".join([heading, *said]))
    return result
