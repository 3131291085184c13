"""The pyinfra operations that stock ones cannot do quickly or safely enough."""

import secrets
from collections.abc import Callable, Generator
from typing import Any

import pyinfra
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.operation import operation

from fleetspec.contract import layout
from fleetspec.engine.scripts import script
from fleetspec.errors import FleetspecError
from fleetspec.rollout import gate
from fleetspec.rollout.target import Target

UPLOAD_SECONDS = 4 * 3600

Commands = Generator[PyinfraCommand, None, None]


class Step(PyinfraCommand):
    """Unlike a StringCommand it can stream bytes, and it never shows them."""

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self._action = action

    def execute(self, state: Any, host: Any, connector_arguments: Any) -> bool:
        try:
            self._action()
        except FleetspecError as error:
            if not pyinfra.is_cli:
                raise
            pyinfra.logger.error(str(error))
            return False
        return True


@operation()
def artifact(target: Target, artifact: str) -> Commands:
    """Push one artifact, check it, and rename it into place."""

    def push() -> None:
        directory = layout.artifacts_dir(target.host.storage.path)
        with target.tar_of(artifact).open("rb") as tar:
            target.run(script("artifact", directory, artifact), tar, UPLOAD_SECONDS)

    yield Step(push)


@operation()
def staged_release(target: Target) -> Commands:
    """Unpack the whole release from one archive, beside the current one."""

    def stage() -> None:
        # A mended release has the digest of the one that it replaces.
        target.staged = f"{target.release.digest[:12]}-{secrets.token_hex(3)}"
        command = script("release", "stage", target.staged, target.host.storage.path)
        target.run(command, target.release.archive())

    yield Step(stage)


@operation()
def current_release(target: Target) -> Commands:
    """Switch to the staged release with one rename. The host reverts unless it is confirmed."""

    def switch() -> None:
        directory = layout.artifacts_dir(target.host.storage.path)
        needed = [f"{directory}/{name}" for name in target.plan.artifacts]
        target.switched = True
        target.run(script("release", "switch", target.staged, *needed))

    yield Step(switch)


@operation()
def loaded_release(target: Target, restart: bool) -> Commands:
    """Have the scheduler serve the current release. No VM stops."""
    yield Step(lambda: target.run(script("release", "load", "restart" if restart else "")))


@operation()
def confirmed_release(target: Target) -> Commands:
    """Pass the health gate over a new connection, and record that on the host."""
    yield Step(lambda: gate.confirm(target))


@operation()
def no_previous_secrets(target: Target) -> Commands:
    """Delete the previous release's secrets. The host cannot go back to that release afterwards."""
    yield Step(lambda: gate.retire_previous(target))
