"""Asks a host what it has. This needs no pyinfra, so commands that run no deploy can use it."""

from collections.abc import Iterable

from fleetspec.engine.scripts import script
from fleetspec.planning import observed
from fleetspec.planning.observed import Observed
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError, printable

SECONDS = 300


def command(storage: str, artifacts: Iterable[str]) -> list[str]:
    return script("observe", storage, *artifacts)


def failure(host: str, cause: str = "") -> HostError:
    cause = cause or "the answer was cut short"
    return HostError(host, f"cannot be examined ({cause}); is it Debian or Ubuntu?")


def observe(connection: Connection, artifacts: Iterable[str] = ()) -> Observed:
    host = connection.host
    result = connection.run(command(host.storage.path, artifacts), timeout=SECONDS)
    if found := observed.parse(printable(result.stdout).split("\n")):
        return found
    raise failure(host.name, printable(result.stderr))
