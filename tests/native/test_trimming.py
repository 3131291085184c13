"""The guest's trimmer on a real ext4, whose image the scheduler's side then frees."""

import os
import subprocess

import pytest

from fleetspec.guest.trimming import Trimmer
from fleetspec.scheduler.lifecycle import capture

MIB = 2**20
PAST = 2**70  # A guest may name any range.


@pytest.fixture
def disk(tmp_path):
    """Yield an image and where it is mounted. Afterwards its file system must be sound."""
    image, mounted = tmp_path / "disk.ext4", tmp_path / "mounted"
    mounted.mkdir()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-b4096", "-m0", image, "512M"], check=True)
    subprocess.run(["mount", "-o", "loop,noinit_itable", image, mounted], check=True)
    yield image, mounted
    subprocess.run(["umount", mounted], check=True)
    subprocess.run(["e2fsck", "-fn", image], check=True)


def sync(mounted):
    subprocess.run(["sync", "-f", mounted], check=True)


def test_deleted_files_leave_the_image_and_the_others_stay(disk):
    image, mounted = disk
    trimmer, contents = Trimmer(mounted), [os.urandom(MIB + 100) for _ in range(100)]
    trimmer.start()
    for number, content in enumerate(contents):
        (mounted / str(number)).write_bytes(content)
    sync(mounted)
    assert trimmer.hold_unused() == []  # Nothing was deleted.
    for number in range(0, 100, 2):
        (mounted / str(number)).unlink()
    sync(mounted)
    before, room = image.stat().st_blocks * 512, os.statvfs(mounted).f_bavail
    unused = trimmer.hold_unused()
    assert trimmer.hold_unused() == unused  # A call may be repeated.
    capture._trim(image, (*unused, (-PAST, 0), (PAST, 2 * PAST)))
    trimmer.finish()
    assert before - image.stat().st_blocks * 512 > 35 * MIB  # ext4 lends no file its last 2%.
    assert (trimmer.hold_unused(), os.statvfs(mounted).f_bavail) == ([], room)
    for number in range(1, 100, 2):
        with (mounted / str(number)).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert file.read() == contents[number]
