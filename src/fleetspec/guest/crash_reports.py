"""What the host has yet to be told of the agent's exits, and of their likely causes."""

from fleetspec.guest import filesystem, processes
from fleetspec.guest.channel import Message

_MOST_EXITS = 1000  # An earlier scheduler acknowledges none.


class CrashReports:
    """The thread that watches the agent's process appends to the lists."""

    def __init__(self) -> None:
        self.exits: list[Message] = []  # not yet reported
        self.unacknowledged: list[Message] = []  # The host may have died before it saved them.
        self.failed_starts: list[Message] = []  # exits of a process that was never ready
        self.has_recovered = False  # from a crash loop
        self._kills = 0  # by the kernel, for lack of memory, that need no report any more

    def needs_attention(self) -> bool:
        return bool(self.exits or self.unacknowledged) or self.has_recovered

    def report_exits(self) -> bool:
        """Move the new exits to those that await the host's word. Return whether there were any."""
        exits, self.has_recovered = _drained(self.exits), False
        self.unacknowledged = [*self.unacknowledged, *exits][-_MOST_EXITS:]
        return bool(exits)

    def take_kills(self) -> int:
        earlier, self._kills = self._kills, processes.out_of_memory_kills()
        return self._kills - earlier

    def take_trouble(self) -> Message:
        return {
            "failed_starts": _drained(self.failed_starts),
            "out_of_memory_kills": self.take_kills(),
            "disk_full": filesystem.is_full(),
        }


def _drained(reports: list[Message]) -> list[Message]:
    """Empty a list to which another thread appends."""
    return [reports.pop(0) for _ in range(len(reports))]
