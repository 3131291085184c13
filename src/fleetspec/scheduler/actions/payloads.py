"""An action's arguments and reply, sealed under its instance's key, so that erasure ends them."""

import asyncio
import contextlib
from pathlib import Path
from typing import TypeVar

import msgspec

from fleetspec.contract.actions import Intent
from fleetspec.scheduler.actions.errand import Reply
from fleetspec.scheduler.lifecycle import garbage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

MAX_REPLY_BYTES = 2**20

_Payload = TypeVar("_Payload", Intent, Reply)


async def save(instance: Instance, action_id: str, payload: Intent | Reply) -> None:
    vault, path = instance.vault(), _path(instance, action_id, type(payload))

    def seal() -> None:
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir()
            files.sync(instance.directory)
        path.unlink(missing_ok=True)
        frames.seal(path, vault.key, [msgspec.msgpack.encode(payload)])
        files.sync(path.parent)

    await asyncio.to_thread(seal)


def load(instance: Instance, action_id: str, kind: type[_Payload]) -> _Payload | None:
    try:
        sealed = frames.unseal(_path(instance, action_id, kind), instance.vault().key)
        return msgspec.msgpack.decode(b"".join(sealed), type=kind)
    except (OSError, ValueError, OperationError):
        return None


def _path(instance: Instance, action_id: str, kind: type) -> Path:
    return instance.directory / garbage.ACTIONS / f"{action_id}.{kind.__name__.lower()}"
