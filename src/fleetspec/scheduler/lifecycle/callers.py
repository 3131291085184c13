"""The requests that are open to an instance. They outlast a sleep that waits on the gateway."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

import msgspec

from fleetspec.policy import idle
from fleetspec.scheduler import network
from fleetspec.scheduler.state.rows import InstanceRow, Notice


class Callers:
    def __init__(self, namespace: network.Namespace) -> None:
        self.namespace = namespace  # It holds the host's ends of their connections.
        self.open = 0
        # When `open` last rose from zero, and when a request last ended, by the monotonic clock.
        self.began_at = self.ended_at = idle.NEVER
        self.sending = 0  # requests whose caller may send more, which a sleeper would miss
        self.patience = 0.0  # how much longer than usual an agent may be silent
        self.kept_for: str | None = None  # the sleep snapshot that holds the guest's ends
        self.told: Notice | None = None  # the notice that a reply has carried
        self.cut: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def begin_request(self) -> None:
        if not self.open:
            self.began_at = time.monotonic()
        self.open += 1

    def end_request(self) -> None:
        self.open -= 1
        self.ended_at = time.monotonic()

    def notice_after_sleep(self, row: InstanceRow) -> Notice | None:
        """Carry a notice that no caller has received over to the next generation."""
        notice = row.notice
        if notice and notice.generation == row.generation and notice != self.told:
            return msgspec.structs.replace(notice, generation=row.generation + 1)
        return notice

    @contextlib.contextmanager
    def still_sending(self) -> Iterator[None]:
        self.sending += 1
        try:
            yield
        finally:
            self.sending -= 1

    def hang_up(self) -> None:
        self.namespace.close()
        if not self.cut.done():
            self.cut.set_result(None)
