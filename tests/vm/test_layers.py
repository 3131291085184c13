"""Layers and ready files on real Firecracker, and what a guest frees."""

import time

import pytest

from fleetspec.contract import control
from fleetspec.policy.compaction import MOST_LAYERS
from fleetspec.policy.compatibility import reports_free_pages
from tests.support.lab_host import STORAGE
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]

MIB = 2**20


def fill(path, mib):
    return f"dd if=/dev/urandom of={path} bs=1M count={mib} 2>&-; sync"


def private_mib(host, agent):
    return int(host.sh(f"grep RssAnon /proc/{agent.info.pid}/status").split()[1]) // 1024


def test_a_heap_is_sealed_once_and_outlasts_merges_in_both_tiers(host, subject):
    digest = subject.sh(f"{fill('/dev/shm/heap', 32)}; cksum /dev/shm/heap")
    facts = [str(number) for number in range(MOST_LAYERS + 1)]
    for fact in facts:
        subject.write(fact)
        subject.sleep()
        assert host.sh(f"ls {STORAGE}/scratch/ready-{subject.info.id}")
    eventually(lambda: len(subject.manifest()["memory"]) < MOST_LAYERS, 120)
    assert subject.info.memory_bytes < 40 * MIB
    assert subject.sh("cksum /dev/shm/heap") == digest
    subject.sleep()
    assert subject.manifest()["memory"][-1]["size"] < 2 * MIB
    host.sh(f"rm {STORAGE}/scratch/ready-{subject.info.id}")
    assert (subject.sh("cksum /dev/shm/heap"), subject.facts()) == (digest, facts)


def test_a_deleted_file_leaves_the_disk(host, subject):
    def disk_mib():
        return int(host.sh(f"du -m {subject.directory}/disk-*").split()[0])

    subject.write("kept")
    subject.sh("dd if=/dev/zero of=/data/large bs=1M count=80 2>&-; sync")
    before = disk_mib()
    subject.sh("rm /data/large")
    saved = subject.checkpoint()
    assert before - disk_mib() > 55
    subject.call(control.RESTORE, snapshot=saved.id)
    subject.call(control.WAKE, cold=True)
    assert subject.ask()["disk"] == ["kept"]
    assert int(subject.sh("df -m --output=avail /data | tail -n 1")) > 1500


def test_freed_memory_leaves_the_host_and_the_snapshot_where_the_release_allows(host, subject):
    subject.write("kept")
    subject.sh(fill("/dev/shm/heap", 32))
    assert subject.sleep().memory_bytes > 32 * MIB
    # These pages stay dirty once they are given back, and are more than the jail's tmpfs holds.
    subject.sh("dd if=/dev/zero of=/dev/shm/more bs=1M count=70 2>&-; rm /dev/shm/more")
    if reports := reports_free_pages(host.call(control.STATUS).firecracker_version):
        eventually(lambda: private_mib(host, subject) < 20, 120)
    subject.sleep()
    subject.sh("rm /dev/shm/heap")
    if reports:
        time.sleep(40)  # A guest reports a sixteenth of its free memory every two seconds.
    subject.sleep()
    if reports:
        eventually(lambda: subject.info.memory_bytes < 12 * MIB, 120)
    assert subject.facts() == ["kept"]
