"""Watches a directory with inotify. Its output is one line of JSON for each change."""

import contextlib
import ctypes
import errno
import json
import os
import select
import struct
import threading
from collections.abc import Iterator

from fleetspec.guest.workspace.entries import Describer
from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.files import NEW, REPLACING
from fleetspec.guest.workspace.frames import Message
from fleetspec.guest.workspace.sessions import Session

_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _ONLY_DIRECTORY, _NOT_UNLINKED = 0x4000, 0x8000, 0x1000000, 0x4000000
_IS_DIRECTORY = 0x40000000
_TYPES = {
    _CREATE: "create",
    _MOVED_TO: "create",
    _MODIFY: "write",
    _ATTRIB: "attributes",
    _MOVED_FROM: "rename",
    _DELETE: "remove",
}
_WANTED = sum(_TYPES) | _ONLY_DIRECTORY | _NOT_UNLINKED

_libc = ctypes.CDLL(None, use_errno=True)


class Watch(Session):
    kind = "watch"
    abandoned_after = 3600.0

    def __init__(self, request: Message, top: str) -> None:
        super().__init__(request["id"], attached=False)
        self.patience = 0  # The kernel does not wait for a reader either.
        self._top, self._is_recursive = top, request["recursive"]
        self._describer = Describer() if request["entries"] else None
        self._directories: dict[int, str] = {}  # by their watches; relative to the top
        self._upload: str | None = None  # the temporary name of one that is being renamed
        self._inotify = -1
        self._reading = threading.Lock()

    def open(self) -> None:
        self._inotify = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        try:
            self._add("")
            for _ in self._add_below(""):
                pass
            threading.Thread(target=self._follow, daemon=True).start()
        except BaseException:
            os.close(self._inotify)
            self._directories.clear()
            raise

    def read(self, cursor: str, lineage: str, *, wait: bool) -> tuple[Message, bytes]:
        self._collect()  # A change that was made before this read is in its answer.
        return super().read(cursor, lineage, wait=wait)

    def close(self) -> None:
        with self._reading:
            self.finish({"status": 0})
            for number in self._directories:  # Each sends an event, which ends the thread.
                _libc.inotify_rm_watch(self._inotify, number)

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._inotify, select.POLLIN)
        while not self.exit:
            poll.poll(60_000)
            self._collect()
        with self._reading:
            os.close(self._inotify)
            self._directories.clear()

    def _collect(self) -> None:
        with self._reading:
            try:
                if not self.exit:
                    self._take(os.read(self._inotify, 2**20))
            except BlockingIOError:
                pass
            except (OSError, Refusal) as error:
                self.finish({"status": 1, "error": str(error)})

    def _take(self, events: bytes) -> None:
        at = 0
        while at < len(events):
            number, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
            if mask & _OVERFLOW:
                raise Refusal("limited", "changes came too fast, and some were lost; watch again")
            if mask & _IGNORED and self._directories.pop(number, None) == "":
                raise Refusal("not_found", "the directory was removed")
            if name and number in self._directories:
                self._note(mask, os.path.join(self._directories[number], name))

    def _note(self, mask: int, path: str) -> None:
        if (name := os.path.basename(path)).startswith((NEW, REPLACING)):
            self._upload = name if mask & _MOVED_FROM else None
            return
        is_unnamed = name[0] == "#" and name[1:].isdigit() and mask & (_ATTRIB | _MODIFY)
        if is_unnamed and not os.path.lexists(os.path.join(self._top, path)):
            return  # The kernel calls an upload by its inode until it has a name.
        upload, self._upload = self._upload, None
        kinds = [kind for bit, kind in _TYPES.items() if mask & bit]
        if upload and mask & _MOVED_TO:
            kinds = ["create", "write"] if upload.startswith(NEW) else ["write"]
        for kind in kinds:
            self._report(kind, path)
        if mask & _IS_DIRECTORY and self._is_recursive:
            if mask & _MOVED_FROM:
                self._drop_below(path)
            elif "create" in kinds:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    self._add(path)
                    for early in self._add_below(path):  # These came before their watch did.
                        self._report("create", early)

    def _report(self, kind: str, path: str) -> None:
        change: Message = {"type": kind, "name": path}
        if self._describer:
            with contextlib.suppress(OSError):
                change["entry"] = self._describer.entry(os.path.join(self._top, path))
        line = json.dumps(change, ensure_ascii=False).encode(errors="surrogateescape") + b"\n"
        self.append("stdout", line)

    def _add(self, directory: str) -> None:
        path = os.fsencode(os.path.join(self._top, directory))
        self._directories[_checked(_libc.inotify_add_watch(self._inotify, path, _WANTED))] = (
            directory
        )

    def _add_below(self, directory: str) -> Iterator[str]:
        """Watch the directories below one, and yield every path that is in them."""
        pending = [directory] * self._is_recursive
        while pending:
            with (
                contextlib.suppress(FileNotFoundError),
                os.scandir(os.path.join(self._top, parent := pending.pop())) as found,
            ):
                for each in found:
                    yield (path := os.path.join(parent, each.name))
                    if each.is_dir(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            self._add(path)
                            pending.append(path)

    def _drop_below(self, moved: str) -> None:
        for number, directory in list(self._directories.items()):
            if f"{directory}/".startswith(f"{moved}/"):
                _libc.inotify_rm_watch(self._inotify, number)
                del self._directories[number]


def _checked(result: int) -> int:
    if result >= 0:
        return result
    if (number := ctypes.get_errno()) == errno.ENOSPC:
        message = "there are too many directories to watch; raise fs.inotify.max_user_watches"
        raise Refusal("limited", message)
    raise OSError(number, os.strerror(number))
