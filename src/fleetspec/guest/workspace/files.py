"""Reads and changes files. Each method runs in a thread that has its user's access."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator

from fleetspec.guest.workspace.context import Context
from fleetspec.guest.workspace.entries import Describer
from fleetspec.guest.workspace.errors import Refusal
from fleetspec.guest.workspace.frames import Line, Message
from fleetspec.guest.workspace.guard import Guard

# An upload has such a name for an instant, just before it gets its own.
NEW, REPLACING = ".fleetspec-new-", ".fleetspec-replacing-"

# Files in /proc and /sys misstate their size, so a small file is read to its end.
_SMALL_BYTES, _MOST_UNSIZED_BYTES = 2**16, 2**24


class Files:
    def __init__(self, request: Message, context: Context, line: Line) -> None:
        self._request, self._context, self._line = request, context, line
        self._path, self._guard = context.path(request["path"]), Guard(context)

    def stat(self) -> Message:
        return Describer().entry(self._path)

    def list(self) -> Message:
        request = self._request
        skip = int(request["cursor"] or 0)
        return Describer().page(self._path, request["depth"], skip, request["limit"])

    def make_directory(self) -> Message:
        if os.path.lexists(self._path):
            kind = "exists" if os.path.isdir(self._path) else "invalid"
            raise Refusal(kind, f"{self._path} exists already")
        with self._guard.changing("write", [path := os.path.realpath(self._path)]):
            os.makedirs(path)
            if self._request["mode"] is not None:
                os.chmod(path, self._request["mode"])
        return self.stat()

    def make_link(self) -> Message:
        with self._guard.changing("write", [path := _without_following(self._path)]):
            os.symlink(self._request["text"], partial := _beside(path, NEW))
            _rename(partial, path)
        return self.stat()

    def move(self) -> Message:
        os.lstat(self._path)
        destination = self._context.path(self._request["to"])
        source, target = map(_without_following, (self._path, destination))
        with self._guard.changing("move", [source, target]):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                os.rename(source, target)
            except OSError as error:  # The overlay does not rename the image's directories.
                if error.errno != errno.EXDEV or os.path.isdir(target):
                    raise
                shutil.move(source, target)
        return Describer().entry(destination)

    def remove(self) -> Message:
        is_directory = stat.S_ISDIR(os.lstat(self._path).st_mode)
        if (path := _without_following(self._path)) == "/":
            raise Refusal("invalid", "the root directory cannot be removed")
        with self._guard.changing("remove", [path]):
            shutil.rmtree(path) if is_directory else os.unlink(path)
        return {}

    def get(self) -> None:
        """Send the file as it is long now. If it shrinks, the connection breaks before the end."""
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            _require_file(self._path, found := os.fstat(descriptor))
            if found.st_size < _SMALL_BYTES:
                return self._line.send({"result": self.stat()}, _read_to_end(descriptor))
            self._line.send({"result": self.stat()}, length=found.st_size)
            return self._send_whole(descriptor, found.st_size)
        finally:
            os.close(descriptor)

    def put(self) -> Message:
        """Write a file without a name, and name it once all of it is on the disk."""
        with self._guard.changing("write", [path := os.path.realpath(self._path)]):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            earlier = _writable(path)
            with _opened(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY) as descriptor:
                self._receive(descriptor)
                self._set_attributes(descriptor, earlier)
                os.fsync(descriptor)
                partial = _beside(path, REPLACING if earlier else NEW)
                with _opened("/proc/self/fd", os.O_PATH) as own:
                    os.link(str(descriptor), partial, src_dir_fd=own)
            _rename(partial, path)
            with contextlib.suppress(PermissionError), _opened(os.path.dirname(path), 0) as parent:
                os.fsync(parent)
        return self.stat()

    def _send_whole(self, descriptor: int, size: int) -> None:
        offset, line = 0, self._line.socket.fileno()
        with contextlib.suppress(OSError):
            while offset < size and (sent := os.sendfile(line, descriptor, offset, size - offset)):
                offset += sent
        if offset < size:
            raise EOFError

    def _receive(self, descriptor: int) -> None:
        self._line.send({"result": {}})
        with open(descriptor, "wb", closefd=False) as file:
            while not (frame := self._line.receive())[0].get("end"):
                file.write(frame[1])

    def _set_attributes(self, descriptor: int, earlier: os.stat_result | None) -> None:
        mode = self._request["mode"]
        if earlier:
            with contextlib.suppress(PermissionError):
                os.chown(descriptor, earlier.st_uid, earlier.st_gid)
            mode = earlier.st_mode & 0o777 if mode is None else mode
        for name, value in self._request["attributes"].items():
            os.setxattr(descriptor, f"user.{name}", os.fsencode(value))
        if mode is not None:
            os.chmod(descriptor, mode)


def _read_to_end(descriptor: int) -> bytes:
    content = bytearray()
    while piece := os.read(descriptor, _SMALL_BYTES):
        content += piece
        if len(content) > _MOST_UNSIZED_BYTES:
            raise Refusal("invalid", "the file has no size, and goes on beyond 16 MiB")
    return bytes(content)


def _writable(path: str) -> os.stat_result | None:
    """Return the file that an upload replaces, if any. Raise if its user may not write it."""
    if not os.path.exists(path):
        return None
    _require_file(path, found := os.stat(path))
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return found


def _require_file(path: str, found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode):
        kind = "a directory" if stat.S_ISDIR(found.st_mode) else "a device, pipe or socket"
        raise Refusal("invalid", f"{path} is {kind}, and not a file")


def _without_following(path: str) -> str:
    """Resolve all but the last name, since a rule must see the path that is really changed."""
    parent, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))


def _beside(path: str, prefix: str) -> str:
    return os.path.join(os.path.dirname(path), prefix + os.urandom(8).hex())


def _rename(partial: str, path: str) -> None:
    try:
        os.rename(partial, path)
    except OSError:
        os.unlink(partial)
        raise


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
