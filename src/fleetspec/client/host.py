"""The client of one host's scheduler."""

from collections.abc import Mapping, Sequence
from typing import Self
from urllib.parse import quote

from fleetspec.client.schedulers import checked_headers
from fleetspec.contract import control
from fleetspec.spec import Host
from fleetspec.ssh.connection import Connection, Result
from fleetspec.ssh.control import Control, Response


class HostClient(Control):
    """Connects on construction. Use it as a context manager, from one thread."""

    def __init__(self, host: Host) -> None:
        super().__init__(Connection(host))
        self.host = host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def run(self, argv: Sequence[str], *, stdin: bytes = b"", timeout: float = 120) -> Result:
        """Run a program on the host, as root."""
        return self._connection.run(argv, stdin=stdin, timeout=timeout)

    def request(
        self,
        instance: str,
        method: str,
        target: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        timeout: float = 300,
    ) -> Response:
        """Send a request to an agent. Its errors are returned, and a scheduler's refusal raises."""
        sent = checked_headers(method, headers or {})
        sent[control.INSTANCE_HEADER] = quote(instance, errors="surrogateescape")
        sent[control.TARGET_HEADER] = quote(target, errors="surrogateescape")
        response = self.send(method, control.CALL_PATH, sent, body, timeout)
        if control.REFUSED_HEADER in response.headers:
            raise response.refusal()
        return response
