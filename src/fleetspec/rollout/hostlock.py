"""A host's lock. A process on the host holds it, and exits when the SSH channel closes."""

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
        self._holder = connection.start(script("lock", self._token, holder_name()), PATIENCE)
        answer = b""
        while not answer.endswith(b"\n") and (more := self._holder.read()):
            answer += more
        word, _, holder = printable(answer).partition(" ")
        if word == "locked":
            threading.Thread(target=self._renew, daemon=True).start()
            return
        result = self._holder.finish()
        if word != "held":
            raise HostError(host, f"cannot take its lock; fix this: {printable(result.stderr)}")
        if holder.startswith(holder_name()):
            raise HostError(host, "is the same machine as another host; check its address")
        raise HostLockedError(
            f"{host}: locked by {holder}; wait for that apply to end, which frees the lock"
        )

    def fenced(self, argv: list[str]) -> list[str]:
        """Wrap `argv` so that the host runs it only while this lock is held."""
        return script("fenced", self._token, *argv)

    def release(self) -> None:
        self._released.set()
        self._holder.close()

    def _renew(self) -> None:
        with contextlib.suppress(HostError):
            while not self._released.wait(PATIENCE / 12):
                self._holder.allow(PATIENCE)
                if not self._holder.write(b"\n"):
                    return
