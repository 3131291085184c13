"""The scheduler's lifecycle with real files and stores, and instances that have a disk but no VM.

They are quarantined, since the scheduler then restores them without waking them.
Run as a program, it restores a checkpoint and is killed at a step.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

from fleetspec.contract import control, layout
from fleetspec.scheduler import wiring
from fleetspec.scheduler.lifecycle import disks, handshake, key_rotation, reconciliation, wake
from fleetspec.scheduler.system import release
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.ssh.errors import RefusedError
from tests.support.databases import close_databases


class Scheduler:
    """Stands where a HostClient would."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.do(self._begin())

    async def _begin(self):
        """The background loops are not started, so a test takes each of their steps itself."""
        self.wired = wiring.Scheduler(self.directory, "runtime")
        self.host, self._calls = self.wired.manager, self.wired.calls
        await self.wired.finish_moves()

    @property
    def backup(self):
        return self.wired.load_for_moves()

    def close(self):
        self.do(self.host.stores.close())
        self.do(self._close_databases())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close_databases(self):
        close_databases(self.host)

    def do(self, work):
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(120)
        except OperationError as error:
            raise RefusedError(self.directory.name, error.code, str(error)) from None

    def call(self, call, request=None, timeout=None, **fields):
        return self.do(getattr(self._calls, call.name)(request or call.request(**fields)))

    def on(self, name, work):
        """Gives `await work(host, instance)`, under the instance's lock."""

        async def locked():
            instance = await self.host.registry.find(name)
            async with self.host.lock(instance):
                return await work(self.host, instance)

        return self.do(locked())

    def reload(self):
        async def serve():
            new = release.load(self.directory)
            with contextlib.ExitStack() as hooks:
                for hook in self.host.hooks.reload:
                    hooks.enter_context(hook(new))
                served = self.host.registry.handovers.over(new)
                async with reconciliation.renaming(self.host, served):
                    self.host.registry.serve(new)
            await reconciliation.follow_release(self.host)
            await key_rotation.rotate(self.host)

        self.do(serve())

    def start(self, name):
        async def give_state(host, instance):
            await give_disk(host, instance, b"blank", quarantined=True)

        self.on(name, give_state)
        return self.admit(name)

    def admit(self, name):
        """All that a wake does before it loads a VM. Gives the variables that the guest gets."""

        async def admit(host, instance):
            await wake.adopt_pins(host, instance)
            given = handshake.secrets(host, instance)
            return {name.removeprefix("FLEETSPEC_"): v.decode() for name, v in given.items()}

        return self.on(name, admit)

    def disk(self, name):
        return self.on(name, lambda _, instance: asyncio.sleep(0, instance.disk))


async def give_disk(host, instance, content, **fields):
    """Make a locked, new instance a stopped one, as if it had run."""
    await instance.store()
    with host.storage.temporary_directory() as scratch:
        (scratch / "disk").write_bytes(content)
        await disks.give_disk(instance, scratch / "disk")
    await force(instance, state="stopped", boot=instance.wanted_boot, **fields)


async def force(instance, **changes):
    """Change any field of a locked instance's row, past the state machine."""
    if "state" in changes:
        changes["since"] = time.time()
    await instance.commit(**changes)


def install(directory, desired, secrets):
    """Write a release, as `apply` would. `secrets` gives each value by its variable."""
    files = {path: file.content for path, file in desired.files.items()}
    files |= {path: secrets[ref.source[0]].encode() for path, ref in desired.secrets.items()}
    files[layout.RELEASE_FILE] = b'{"digest": "test"}'
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)


class AtStep(logging.Handler):
    def __init__(self, step, fault):
        super().__init__()
        self._step, self._fault = step, fault

    def __enter__(self):
        logging.getLogger("fleetspec").addHandler(self)
        logging.getLogger("fleetspec").setLevel(logging.DEBUG)

    def __exit__(self, *_):
        logging.getLogger("fleetspec").removeHandler(self)
        logging.getLogger("fleetspec").setLevel(logging.NOTSET)

    def emit(self, record):
        if record.getMessage() == f"step {self._step}":
            self._fault()


if __name__ == "__main__":
    directory, step, call_name, fields = sys.argv[1:]
    call = getattr(control, call_name.upper())
    with AtStep(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        Scheduler(directory).call(call, msgspec.json.decode(fields, type=call.request))
