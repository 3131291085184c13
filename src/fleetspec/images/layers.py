"""Flattens a container image's layers to one tar.

The tree exists only in memory. So it needs no root, and no path in a layer reaches this machine.
"""

import contextlib
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec.images import archive, extraction
from fleetspec.images.extraction import ImageError, quoted

MAX_DEPTH = 256
_MAX_LINKS = 40
_MAX_NAME = 255
_MAX_PATH = 4095
_MAX_NUMBER = 2**32 - 1  # of an owner or a time in squashfs
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_XATTR = "SCHILY.xattr."


@dataclass(slots=True)
class _Node:
    member: tarfile.TarInfo  # hard links share one
    tar: tarfile.TarFile | None  # the layer that holds its content
    layer: int  # the last layer that put something at or under this name
    children: dict[str, "_Node"] = field(default_factory=dict)


def flatten(target: Path, layers: Iterable[Path], added: Mapping[str, archive.File]) -> None:
    """Merge `layers`, which are tars, lowest first. `added` replaces entries in the root."""
    tree = _Tree()
    with contextlib.ExitStack() as stack:
        for path in layers:
            tree.layer += 1
            try:
                size = _complete(path)
                tree.lay(stack.enter_context(extraction.opened(path)), size)
            except extraction.DAMAGE as error:
                raise ImageError(
                    f"layer {tree.layer} is not a whole tar ({error}); build the image again"
                ) from None
        for name in added:
            tree.root.children.pop(name, None)
        with tarfile.TarFile(target, "w", encoding="utf-8", copybufsize=2**20) as tar:
            _write(tar, tree.root)
            for name, file in added.items():
                archive.add(tar, name, file)


def _complete(path: Path) -> int:
    """Append the padding and end mark that some builders omit, and return the earlier size."""
    size = path.stat().st_size
    os.truncate(path, size + 3 * tarfile.BLOCKSIZE)
    return size


class _Tree:
    def __init__(self) -> None:
        self.layer = self.entries = self.bytes = 0
        self.root = self._directory()

    def lay(self, tar: tarfile.TarFile, size: int) -> None:
        for member in tar:
            self._count(member)
            if member.size < 0 or (not member.sparse and member.offset_data + member.size > size):
                raise EOFError(f"it ends within {quoted(member.name)}")
            self._add(member, tar)
        # tarfile takes a damaged header for the end.
        assert tar.fileobj
        tar.fileobj.seek(tar.offset)
        if any(tar.fileobj.read(tarfile.BLOCKSIZE)):
            raise EOFError("a header is damaged")

    def _count(self, member: tarfile.TarInfo) -> None:
        self.entries += 1
        self.bytes += member.size  # a sparse file is larger than its place in the tar
        if self.bytes > extraction.MAX_BYTES:
            raise extraction.too_large()
        if self.entries > extraction.MAX_ENTRIES:
            raise ImageError(
                f"it holds more than {extraction.MAX_ENTRIES:,} files; make the image smaller"
            )

    def _add(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        *parents, name = self._split(member.name, member)
        if not name or any(parent.startswith(_WHITEOUT) for parent in parents):
            return  # the root itself, or the bookkeeping of AUFS
        if name.startswith(_WHITEOUT):
            if directory := self._find(parents, member, make=False):
                names = list(directory.children) if name == _OPAQUE else [name[len(_WHITEOUT) :]]
                self._hide(directory, names)
            return
        if not (0 <= member.uid < _MAX_NUMBER and 0 <= member.gid < _MAX_NUMBER):
            raise self._refusal(member, "has an owner that Linux cannot have")
        if member.issym() and not 0 < len(os.fsencode(member.linkname)) <= _MAX_PATH:
            raise self._refusal(member, "is a link whose target is empty or too long")
        node = self._linked(member) if member.islnk() else _Node(member, tar, self.layer)
        directory = self._find(parents, member, make=True)
        assert directory
        present = directory.children.get(name)
        if present and present.member.isdir() and member.isdir():
            node.children = present.children
        directory.children[name] = node

    def _split(self, path: str, member: tarfile.TarInfo) -> list[str]:
        parts = posixpath.normpath(path.lstrip("/")).split("/")
        if parts[0] == "..":
            raise self._refusal(member, "leads out of the image")
        if "\0" in path or len(os.fsencode(path)) > _MAX_PATH:
            raise self._refusal(member, "is a path that Linux cannot have")
        self._check_name(parts[-1].removeprefix(_WHITEOUT), member)
        return [""] if parts == ["."] else parts

    def _check_name(self, name: str, member: tarfile.TarInfo) -> None:
        if len(os.fsencode(name)) > _MAX_NAME or "\0" in name:
            raise self._refusal(member, "is a path that Linux cannot have")

    def _linked(self, member: tarfile.TarInfo) -> _Node:
        *parents, name = self._split(member.linkname, member)
        directory = self._find(parents, member, make=False)
        original = directory.children.get(name) if directory else None
        if original is None or original.member.isdir():
            raise self._refusal(member, "is a hard link to no file")
        return _Node(original.member, original.tar, self.layer)

    def _find(self, parts: list[str], member: tarfile.TarInfo, *, make: bool) -> _Node | None:
        """Find a directory, following links as the guest would. None leads above the root."""
        trail, pending, followed = [self.root], parts[::-1], 0
        while pending:
            part = pending.pop()
            if part in ("", ".", ".."):
                if part == ".." and len(trail) > 1:
                    trail.pop()
                continue
            node = trail[-1].children.get(part)
            if node is None and make:
                self._check_name(part, member)
                node = trail[-1].children[part] = self._directory()
                self._count(node.member)
            if node and node.member.issym():
                if (followed := followed + 1) > _MAX_LINKS:
                    raise self._refusal(member, "lies under a loop of links")
                if node.member.linkname.startswith("/"):
                    del trail[1:]
                pending += node.member.linkname.split("/")[::-1]
            elif node and node.member.isdir():
                trail.append(node)
                if len(trail) > MAX_DEPTH:
                    raise self._refusal(member, f"is more than {MAX_DEPTH} directories deep")
            elif make:
                raise self._refusal(member, "lies under a file")
            else:
                return None
        if make:
            for node in trail:
                node.layer = self.layer
        return trail[-1]

    def _hide(self, directory: _Node, names: list[str]) -> None:
        """A whiteout hides what lower layers put there, wherever it comes in its own layer."""
        for name in directory.children.keys() & names:
            node = directory.children[name]
            if node.layer < self.layer:
                del directory.children[name]
            else:
                self._hide(node, list(node.children))

    def _directory(self) -> _Node:
        member = tarfile.TarInfo()
        member.type, member.mode, member.mtime = tarfile.DIRTYPE, 0o755, archive.EPOCH
        return _Node(member, None, self.layer)

    def _refusal(self, member: tarfile.TarInfo, complaint: str) -> ImageError:
        return ImageError(
            f"{quoted(member.name)} in layer {self.layer} {complaint}; build the image without it"
        )


def _write(tar: tarfile.TarFile, root: _Node) -> None:
    first_names: dict[tarfile.TarInfo, str] = {}
    for name, node in _walk(root, ""):
        given = node.member
        if not (given.isreg() or given.isdir() or given.issym() or given.isfifo()):
            continue  # the guest brings its own devices
        member = tarfile.TarInfo(name)
        member.mode, member.uid, member.gid = given.mode & 0o7777, given.uid, given.gid
        member.mtime = int(min(max(0, given.mtime), _MAX_NUMBER))
        if (first := first_names.setdefault(given, name)) != name:
            member.type, member.linkname = tarfile.LNKTYPE, first
            tar.addfile(member)
            continue
        member.pax_headers = {k: v for k, v in given.pax_headers.items() if _is_kept(k)}
        if given.isreg():
            assert node.tar
            member.size = given.size
            tar.addfile(member, node.tar.extractfile(given))
        else:
            member.type, member.linkname = given.type, given.linkname
            tar.addfile(member)


def _walk(directory: _Node, prefix: str) -> Iterator[tuple[str, _Node]]:
    for name, node in sorted(directory.children.items()):
        yield prefix + name, node
        yield from _walk(node, f"{prefix}{name}/")


def _is_kept(header: str) -> bool:
    """Other attributes describe the builder's machine, or would control the guest's overlay."""
    return header == f"{_XATTR}security.capability" or (
        header.startswith(f"{_XATTR}user.") and not header.startswith(f"{_XATTR}user.overlay.")
    )
