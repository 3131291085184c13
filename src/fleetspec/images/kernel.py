"""Converts Debian's kernel package into what Firecracker boots: an ELF and an initramfs."""

import io
import lzma
import re
import stat
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import extraction

_DEPENDS = re.compile(rb"\0depends=([\w,-]*)\0")
_CONSOLE = (5, 1)


def unpack(bzimage: Path, target: Path) -> None:
    """Write the ELF inside a bzImage. The offsets are those of the x86 boot protocol."""
    image = bzimage.read_bytes()
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = (image[0x1F1] + 1) * 512 + offset
    payload = image[start : start + length]
    # The kernel's build appends the unpacked size, except to gzip, which ends with it already.
    packed = io.BytesIO(payload if payload.startswith(b"\x1f\x8b") else payload[:-4])
    if not extraction.is_compressed(packed):
        raise FleetspecError(f"{bzimage.name}: compressed in an unknown way; upgrade fleetspec")
    extraction.expand(packed, target, extraction.MAX_BYTES)


def modules(directory: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """Return the wanted modules that are not built in, uncompressed and in dependency order."""
    built_in = {_name(line) for line in (directory / "modules.builtin").read_text().split()}
    available = {_name(path.name): path for path in directory.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}
    kernel = directory.name

    def visit(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in available:
            raise FleetspecError(f"kernel {kernel}: has no module {name}; upgrade fleetspec")
        code = available[name].read_bytes()
        if available[name].suffix == ".xz":
            code = lzma.decompress(code)
        depends = _DEPENDS.search(code)
        for needed in depends[1].decode().split(",") if depends and depends[1] else ():
            visit(_name(needed))
        ordered[name] = code

    for name in wanted:
        visit(name)
    return ordered


def initramfs(init: bytes, busybox: bytes, drivers: Mapping[str, bytes]) -> bytes:
    """Return an uncompressed cpio. It is built here, as making /dev/console on disk needs root."""
    directories = ("bin", "dev", "modules", "proc", "sys", "system")
    members = [
        *((name, stat.S_IFDIR | 0o755, b"") for name in directories),
        ("dev/console", stat.S_IFCHR | 0o600, b""),
        ("bin/busybox", stat.S_IFREG | 0o755, busybox),
        ("init", stat.S_IFREG | 0o755, init),
        *(
            (f"modules/{number:02}-{name}.ko", stat.S_IFREG | 0o644, code)
            for number, (name, code) in enumerate(drivers.items(), 1)
        ),
        ("TRAILER!!!", 0, b""),
    ]
    return b"".join(_cpio_member(inode, *member) for inode, member in enumerate(members, 1))


def _cpio_member(inode: int, name: str, mode: int, content: bytes) -> bytes:
    device = _CONSOLE if stat.S_ISCHR(mode) else (0, 0)
    fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, *device, len(name) + 1, 0)
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))


def _name(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].replace("-", "_")
