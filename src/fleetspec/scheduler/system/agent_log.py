"""An instance's log: its agent's latest output, with the time of each line."""

import contextlib
import os
import re
import time
from pathlib import Path

from fleetspec.contract.control import Logs
from fleetspec.contract.guest import TIME_MARK

_MOST_BYTES = 2**20  # in each of its two files
_MARK = re.compile(TIME_MARK)
_GAP = "fleetspec: some output was dropped before it could be read\n"


class AgentLog:
    def __init__(self, directory: Path) -> None:
        self.path, self._earlier = directory / "agent.log", directory / "agent.log.1"

    def append(self, text: str) -> None:
        if not text:
            return
        content = text.encode(errors="replace")[-_MOST_BYTES:]
        if not content.startswith(b"\x1e"):
            content = b"\x1e%.3f %s" % (time.time(), content)
        with contextlib.suppress(OSError):  # A full disk must not stop an agent.
            with open(self.path, "ab") as file:
                file.write(content)
                full = file.tell() >= _MOST_BYTES
            if full:
                os.replace(self.path, self._earlier)

    def marked(self) -> str:
        """The whole log as it is stored, for another host."""
        return self._after("")[0]

    def read(self, cursor: str = "") -> Logs:
        """Return what was written since the read that gave this cursor, or else all."""
        marked, cursor = self._after(cursor)
        times: list[float | None] = []
        now = None
        for line in marked.split("\n") if marked else ():
            marks = [float(mark) for mark in _MARK.findall(line)]
            times.append(marks[0] if marks and line.startswith("\x1e") else now)
            now = marks[-1] if marks else now
        return Logs(text=_MARK.sub("", marked), times=tuple(times), cursor=cursor)

    def _after(self, cursor: str) -> tuple[str, str]:
        """A cursor is a file's inode, which a rotation keeps, and an offset in that file."""
        inode, _, offset = cursor.partition(":")
        content = _GAP.encode() if cursor else b""
        for path in (self._earlier, self.path):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                own = str(os.fstat(file.fileno()).st_ino)
                if own == inode and offset.isdecimal():
                    content = b""
                    file.seek(int(offset))
                content += file.read()
                cursor = f"{own}:{file.tell()}"
        return content.decode(errors="replace"), cursor
