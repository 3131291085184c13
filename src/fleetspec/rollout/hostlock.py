"""A host's lock: held by a process at the far end of a channel, so it outlives no holder."""

import contextlib
import secrets
import threading

from fleetspec.engine.scripts import PATIENCE, script
from fleetspec.errors import HostLockedError
from fleetspec.planning.history import holder_name
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError, printable


class HostLock:
    def __init__(self, connection: Connection) -> None:
        host = connection.host.name
        self._token = secrets.token_hex(8)
        self._released = threading.Event()
        self._keeper = connection.start(script("lock", self._token, holder_name()), PATIENCE)
        answer = b""
        while not answer.endswith(b"\n") and (more := self._keeper.read()):
            answer += more
        word, _, holder = printable(answer).partition(" ")
        if word == "locked":
            threading.Thread(target=self._keep, daemon=True).start()
            return
        result = self._keeper.finish()
        if word != "held":
            raise HostError(host, f"cannot take its lock; mend this: {printable(result.stderr)}")
        if holder.startswith(holder_name()):
            raise HostError(host, "is the same machine as another host; check its address")
        raise HostLockedError(
            f"{host}: locked by {holder}; wait for that apply to end, which frees the lock"
        )

    def fenced(self, argv: list[str]) -> list[str]:
        """`argv`, to be run only while this lock is held."""
        return script("fenced", self._token, *argv)

    def release(self) -> None:
        self._released.set()
        self._keeper.close()

    def _keep(self) -> None:
        with contextlib.suppress(HostError):
            while not self._released.wait(PATIENCE / 12):
                self._keeper.allow(PATIENCE)
                if not self._keeper.write(b"\n"):
                    return
