"""The pyinfra operations for what the stock ones cannot do quickly or safely enough."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

import pyinfra
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.operation import operation
from pyinfra.context import host
from pyinfra.facts.files import Directory, Link, Sha256File

from fleetspec.contract import layout
from fleetspec.engine.facts import ArtifactIsIntact, SchedulerHealth
from fleetspec.engine.scripts import script
from fleetspec.errors import FleetspecError
from fleetspec.planning.release import WantedRelease

UPLOAD_SECONDS = 4 * 3600

Commands = Generator[PyinfraCommand, None, None]


class Call(PyinfraCommand):
    """Calls a function, whose errors reach the operator without a traceback."""

    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__()
        self._function = function

    def execute(self, state: Any, host: Any, connector_arguments: Any) -> bool:
        try:
            self._function()
        except FleetspecError as error:
            if not pyinfra.is_cli:
                raise
            pyinfra.logger.error(str(error))
            return False
        return True


class Script(Call):
    """Runs a script of shell/. Unlike a StringCommand it streams bytes, and never shows them."""

    def __init__(self, *words: str, stdin: Callable[[], bytes | Path] = bytes) -> None:
        super().__init__(self._run)
        self.words, self.stdin = words, stdin
        self._connector: Any = host.connector

    def _run(self) -> None:
        change, argv, source = self._connector.change, script(*self.words), self.stdin()
        if isinstance(source, bytes):
            change(argv, stdin=source)
        else:
            with source.open("rb") as file:
                self._connector.upload = file
                change(argv, stdin=file, timeout=UPLOAD_SECONDS)


@operation()
def artifact(directory: str, artifact: str, build: Callable[[str], Path]) -> Commands:
    """Ensure that an artifact is installed and intact.

    + directory: the host's directory of artifacts
    + artifact: its name
    + build: returns the tar for a name, and is called only for an upload
    """
    if host.get_fact(ArtifactIsIntact, path=f"{directory}/{artifact}"):
        host.noop(f"{artifact} is intact")
    else:
        yield Script("artifact", directory, artifact, stdin=lambda: build(artifact))


@operation()
def durable_file(directory: str, filename: str, content: bytes) -> Commands:
    """Ensure that a small file has this content. It is replaced atomically, and synced."""
    found = host.get_fact(Sha256File, path=f"{directory}/{filename}")
    if found == hashlib.sha256(content).hexdigest():
        host.noop(f"{filename} is up to date")
    else:
        size = str(len(content))
        yield Script("storage", "put", directory, filename, size, stdin=lambda: content)


@operation()
def staged_release(release: str, contents: WantedRelease, storage: str) -> Commands:
    """Ensure that a release is unpacked beside the current one.

    + release: the name of its directory, which appears only once it is complete
    + contents: its files and secrets, which travel as one archive
    + storage: the storage path, which takes the secrets
    """
    if host.get_fact(Directory, path=f"{layout.RELEASES}/{release}"):
        host.noop(f"{release} is staged")
    else:
        yield Script("release", "stage", release, storage, stdin=contents.archive)


@operation()
def current_release(release: str, requires: Sequence[str] = ()) -> Commands:
    """Ensure that a staged release is current. The host reverts a switch that nobody confirms.

    + release: the name of its directory
    + requires: the artifacts' directories, without which the switch is refused
    """
    link = host.get_fact(Link, path=layout.CURRENT)
    if link and link["link_target"] == f"releases/{release}":
        host.noop(f"{release} is current")
    else:
        yield Script("release", "switch", release, *requires)


@operation()
def scheduler(digest: str, reloaded: bool = False, restarted: bool = False) -> Commands:
    """Ensure that the scheduler serves the current release. No VM stops.

    + digest: the current release's digest
    + reloaded, restarted: reload or restart it even if it reports that digest
    """
    health = None if reloaded or restarted else host.get_fact(SchedulerHealth)
    if health and health.digest == digest:
        host.noop("the scheduler serves the current release")
    else:
        yield Script("release", "load", "restart" if restarted else "")


@operation(is_idempotent=False)
def call(function: Callable[[], object]) -> Commands:
    """Call a function. The stock `python.call` would turn its error into a traceback."""
    yield Call(function)
