"""Mounts the agent's root: its read-only image, under an overlay that is kept on its disk."""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from fleetspec.guest.image import IMAGE, Program, User

ROOT = Path("/mnt/agent")
DISK = Path("/mnt/disk")
# The agent sees this as /run/fleetspec.
SHARED = Path("/run/agent/fleetspec")

# Without `persist`, these always exist, and no image replaces a file that the agent wrote in them.
_DATA = ("/data", "/home", "/root")
_DEVICE = "/dev/vdc"
_BUSYBOX = "/usr/bin/busybox"
_BLOCK = 4096
_FULL_BYTES = 4 * 2**20  # A disk with less room counts as full.
_BIND_TREE = 0x1000 | 0x4000
_DETACH = 0x2
_NO_ATIME = 0x400
_BLKFLSBUF = 0x1261
_EXT4_IOC_RESIZE_FS = 0x40086610

_libc = ctypes.CDLL(None, use_errno=True)


def mount_root(
    image: str, persist: list[str] | None, program: Program, note: Callable[[str], None]
) -> None:
    """Mount the disk. It may have been swapped for another since this kernel booted."""
    _mount_disk()
    upper, work, user = DISK / "upper", DISK / "work", program.user
    upper.mkdir(exist_ok=True)
    if recorded("image") != image:
        fit_to_image(upper, persist, program, note)
        record("user", str(user.uid))
        record("identity", "")
        record("image", image)
    _mount_overlay(upper, work, list(_DATA) if persist is None else persist, user)
    if persist is None:
        copy_volumes(program.volumes)
    if not recorded("identity"):
        name_localhost()


def fit_to_image(
    upper: Path, persist: list[str] | None, program: Program, note: Callable[[str], None]
) -> None:
    """Adapt the disk to a new image, whose files the agent's earlier changes would hide."""
    earlier_uid, volumes = int(recorded("user") or 0), _recorded_volumes()
    if persist is not None:
        kept = [_inside(upper, path) for path in persist]
        keep_only(upper, kept)
        _transfer_ownership(kept, earlier_uid, program.user)
        if volumes:
            record("volumes", "{}")
    elif any(upper.iterdir()):
        from fleetspec.guest import migration  # imported late to save memory at a first start

        for volume in filter(volumes.get, volumes):
            migration.detach(_inside(upper, volume))
        whole = [*_DATA, *volumes, *program.volumes]
        migration.Migration(upper, IMAGE, whole, note).run(earlier_uid, program.user)


def copy_volumes(declared: tuple[str, ...]) -> None:
    """Copy the image's files into each new volume, so that no later image changes part of it."""
    volumes = _recorded_volumes()
    if new := [volume for volume in declared if volume not in volumes]:
        from fleetspec.guest import migration

        for volume in new:
            inside = _inside(ROOT, volume)
            is_plain = inside.resolve() == inside and inside.is_dir()
            volumes[volume] = is_plain and migration.copy_up(inside)
        record("volumes", json.dumps(volumes))


def _recorded_volumes() -> dict[str, bool]:
    """Map each volume that an image has declared on this disk to whether its files were copied."""
    volumes: dict[str, bool] = json.loads(recorded("volumes") or "{}")
    return volumes


def _inside(top: Path, path: str) -> Path:
    return top / PurePosixPath(path).relative_to("/")


def mount_changes() -> Path:
    """Mount the disk with no image under it. Return the directory of the agent's changes."""
    _mount_disk()
    return DISK / "upper"


def _mount_disk() -> None:
    with open(_DEVICE, "rb") as device:
        fcntl.ioctl(device, _BLKFLSBUF)
        blocks = device.seek(0, os.SEEK_END) // _BLOCK
    _mount(_DEVICE, DISK, "ext4", _NO_ATIME, "noinit_itable,errors=remount-ro")
    _grow(blocks)


@contextlib.contextmanager
def throwaway_root(user: User) -> Iterator[None]:
    """Mount the agent's root with its changes in memory, leaving the disk untouched."""
    _mount("tmpfs", DISK, "tmpfs", 0)
    _mount_overlay(DISK / "upper", DISK / "work", ["/data"], user, run="/mnt/disk/run")
    name_localhost()
    try:
        yield
    finally:
        for mount in (ROOT, DISK):
            if _libc.umount2(bytes(mount), _DETACH) != 0:
                raise OSError(f"cannot unmount {mount}: {os.strerror(ctypes.get_errno())}")


def _mount_overlay(
    upper: Path, work: Path, persist: list[str], user: User, run: str = "/run/agent"
) -> None:
    sdk = Path(run, "fleetspec/python")
    for directory in (upper, work, sdk):
        directory.mkdir(parents=True, exist_ok=True)
    _mount("overlay", ROOT, "overlay", 0, f"lowerdir={IMAGE},upperdir={upper},workdir={work}")
    _mount("/opt/fleetspec", sdk, "", _BIND_TREE)
    for name, source in {"dev": "/dev", "sys": "/sys", "run": run}.items():
        (ROOT / name).mkdir(exist_ok=True)
        _mount(source, ROOT / name, "", _BIND_TREE)
    (ROOT / "proc").mkdir(exist_ok=True)  # Each PID namespace mounts its own.
    copy_run_directory(IMAGE / "run", Path(run))
    for path in ("/etc", "/tmp", *persist):
        inside = _inside(ROOT, path)
        if not os.path.lexists(inside):
            inside.mkdir(parents=True)
            if path == "/tmp":
                inside.chmod(0o1777)
            elif path in persist:
                os.chown(inside, user.uid, user.gid)
    os.chown(run, user.uid, user.gid)


def copy_run_directory(source: Path, target: Path) -> None:
    """Copy what the image has in /run, such as /run/postgresql, which a mount would hide."""
    for entry in source.iterdir() if source.is_dir() and not source.is_symlink() else ():
        if entry.name != SHARED.name:
            subprocess.run([_BUSYBOX, "cp", "-a", entry, target], check=True)


def name_localhost() -> None:
    """Let an agent that starts before its instance has an identity resolve `localhost`."""
    replace(ROOT / "etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")


def is_full() -> bool:
    space = os.statvfs(DISK)
    return space.f_bavail * space.f_frsize < _FULL_BYTES or not space.f_favail


def _transfer_ownership(kept: list[Path], earlier: int, user: User) -> None:
    """Give the files of the earlier image's user to the new image's user."""
    for top in kept if earlier != user.uid else ():
        if top.resolve() == top and top.exists():
            for path in (top, *top.rglob("*")):
                if path.lstat().st_uid == earlier:
                    os.lchown(path, user.uid, user.gid)


def keep_only(directory: Path, kept: list[Path]) -> None:
    """Delete everything in a directory except `kept`. This is safe to repeat if interrupted."""
    if directory in kept:
        return
    for entry in directory.iterdir():
        if entry in kept:
            continue
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        elif any(entry in path.parents for path in kept):
            keep_only(entry, kept)
        else:
            shutil.rmtree(entry)


def recorded(name: str) -> str:
    """Read a note that the supervisor keeps on the disk, outside the agent's root."""
    try:
        return (DISK / name).read_text()
    except FileNotFoundError:
        return ""


def record(name: str, value: str) -> None:
    # The changes that the note records must reach the disk before the note does.
    os.sync()
    replace(DISK / name, value)


def replace(path: Path | str, content: str | bytes, mode: int = 0o644) -> None:
    """Write a file so that a reader sees all of the old content or all of the new."""
    partial = f"{path}.new"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        os.write(descriptor, content.encode() if isinstance(content, str) else content)
    finally:
        os.close(descriptor)
    os.replace(partial, path)


def _grow(blocks: int) -> None:
    descriptor = os.open(DISK, os.O_RDONLY)
    try:
        fcntl.ioctl(descriptor, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
    finally:
        os.close(descriptor)


def _mount(source: str, target: Path, kind: str, flags: int, options: str = "") -> None:
    arguments = (source.encode(), bytes(target), kind.encode(), ctypes.c_ulong(flags))
    if _libc.mount(*arguments, options.encode()) != 0:
        raise OSError(f"cannot mount {source} on {target}: {os.strerror(ctypes.get_errno())}")
