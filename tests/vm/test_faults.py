"""VMs that die, disks that fill, files that cannot be deleted, and hosts that change."""

import contextlib
import json

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control, layout
from tests.support.lab_host import SCHEDULER, STORAGE
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("notes", "subject")]


def test_a_vm_that_dies_starts_from_its_disk_and_says_that_memory_was_lost(lab, host, agents):
    hardy = agents("demo/hardy")
    hardy.ask("/", "synced")
    hardy.sh("sync")
    host.sh(f"kill -9 {hardy.info.pid}")
    eventually(lambda: hardy.info.state == "stopped")
    called = lab.run("agent", "call", hardy.name)
    assert "memory was lost" in called.stderr
    assert (json.loads(called.stdout)["served"], json.loads(called.stdout)["notes"]) == (
        1,
        ["synced"],
    )
    assert hardy.info.generation == 2
    assert any("memory was lost" in warning for warning in host.call(control.STATUS).warnings)
    assert host.leftovers() == set()


def test_a_snapshot_that_cannot_be_deleted_blocks_no_later_one(host, subject):
    subject.write("one")
    subject.sleep()
    eventually(lambda: subject.manifest()["disk"]["digest"])
    stuck = f"{subject.directory}/snapshots/{subject.manifest()['id']}"
    host.sh(f"chattr -R +i {stuck}")
    try:
        subject.write("two")
        subject.sleep()
        assert host.sh(f"ls {stuck}")
    finally:
        host.sh(f"chattr -R -i {stuck}")
    assert subject.facts() == ["one", "two"]
    assert host.leftovers() == set()


def test_a_restart_removes_orphans_and_rebuilds_a_lost_database(host, agents):
    awake, asleep = agents("demo/crowd/1"), agents("demo/crowd/2")
    for agent in (awake, asleep):
        agent.write(agent.name)
    asleep.sleep()
    asleep.checkpoint("kept")
    asleep.call(control.PIN, snapshot="kept")
    checkpoints, pid = asleep.checkpoints(), awake.info.pid
    orphan = "0123456789abcdef"
    cgroup = f"/sys/fs/cgroup/{layout.VMS_CGROUP}/{orphan}"
    host.sh(
        f"systemctl stop {SCHEDULER}; cd {STORAGE}; rm state.db*; "
        f"mkdir -p {cgroup} jails/firecracker/{orphan}/root instances/{orphan} scratch/x; "
        f"setsid -f sh -c 'echo 0 > {cgroup}/cgroup.procs; exec sleep 600' <&- >&- 2>&-"
    )
    host.restart_scheduler()
    assert host.leftovers() == set()
    assert (asleep.checkpoints(), awake.info.pid) == (checkpoints, pid)
    assert [agent.facts() for agent in (awake, asleep)] == [[awake.name], [asleep.name]]


def test_a_checkpoint_from_another_cpu_is_drilled_and_restored_as_its_disk(lab, host, agents):
    careful = agents("other/keeper")
    careful.ask("/", "one")
    careful.checkpoint("before")
    careful.ask("/", "two")
    careful.sleep()
    host.sh("sed 's/^model name.*/model name : Another CPU/' /proc/cpuinfo > /run/cpuinfo")
    with host.scheduler_with("BindReadOnlyPaths=/run/cpuinfo:/proc/cpuinfo"):
        drilled = careful.call(control.DRILL, snapshot="before")
        assert drilled.coherent and "only the disk was tested" in drilled.detail
        with pytest.raises(RefusedError, match="To restore its disk alone"):
            careful.call(control.RESTORE, snapshot="before")
        said = lab.run("snapshot", "restore", careful.name, "before", "--yes").stdout
        assert "with its disk alone" in said
        state = careful.ask()
        assert (state["served"], state["notes"]) == (1, ["one"])


def test_a_sleeper_with_a_damaged_disk_starts_only_when_an_operator_asks(host, agents):
    keeper = agents("other/keeper")
    keeper.ask("/", "one")
    keeper.sleep()
    eventually(lambda: keeper.manifest()["disk"]["digest"])
    # The file system does not use the first bytes of its disk.
    host.sh(f"printf x | dd of=$(ls {keeper.directory}/disk-*) conv=notrunc,fsync status=none")
    for attempt in (keeper.ask, keeper.checkpoint):
        with pytest.raises(RefusedError, match="not the disk that this memory was saved with"):
            attempt()
    keeper.call(control.WAKE, cold=True)
    assert (keeper.ask()["notes"], keeper.info.problem) == (["one"], None)
    (saved,) = keeper.checkpoints()
    assert keeper.manifest(saved.id)["note"] == "the disk alone: it is damaged"


@contextlib.contextmanager
def on_small_ext4(host):
    """New, empty storage without reflinks. The artifacts, templates and secrets stay in place."""
    assert not any(instance.pid for instance in host.call(control.INSTANCES))
    host.sh(
        f"set -e; systemctl stop {SCHEDULER}; truncate -s 1G {STORAGE}/small.img; "
        f"mke2fs -q -t ext4 -m 0 {STORAGE}/small.img; mkdir -p /mnt/real; "
        f"mount --bind --make-private {STORAGE} /mnt/real; "
        f"mount -o loop /mnt/real/small.img {STORAGE}; "
        f"cp -a /mnt/real/digests.* /mnt/real/release-secrets {STORAGE}; "
        f"rm -f {STORAGE}/release-secrets/.spare; for d in artifacts templates; do "
        f"mkdir {STORAGE}/$d; mount --bind /mnt/real/$d {STORAGE}/$d; done"
    )
    try:
        host.restart_scheduler()
        yield
    finally:
        for instance in host.call(control.INSTANCES):
            if instance.id:
                host.agent(instance.name).erase()
        host.sh(
            f"set -e; systemctl stop {SCHEDULER}; umount {STORAGE}/artifacts {STORAGE}/templates; "
            f"umount {STORAGE} /mnt/real; rm {STORAGE}/small.img"
        )
        host.restart_scheduler()


def test_without_reflinks_it_all_works_and_a_full_disk_loses_nothing(host):
    def leave_free(mebibytes):
        host.sh(
            f'cd {STORAGE}; until [ -z "$(ls trash)" ]; do sleep 0.3; done; '
            "rm -f filler; sync -f .; "
            "free=$(df -BM --output=avail . | tail -1 | tr -d M); "
            f"fallocate -l $((free - {mebibytes}))M filler"
        )

    with on_small_ext4(host):
        subject, newcomer = host.agent("demo/subject"), host.agent("demo/crowd/1")
        assert any("no reflinks" in warning for warning in host.call(control.STATUS).warnings)
        subject.write("one")
        subject.checkpoint("one")
        subject.write("two")
        subject.call(control.RESTORE, snapshot="one")
        assert subject.facts() == ["one"]

        leave_free(36)  # under the reserve
        with pytest.raises(RefusedError, match=r"a new instance \(`storage.reserve`\)"):
            newcomer.ask()
        pid = subject.info.pid
        subject.ask("/fill", 40)  # more than there is room to save
        for cause in ("No space left", "saving an agent needs"):
            with pytest.raises(RefusedError, match=cause):
                subject.sleep()
            assert subject.info.pid == pid
            assert "cannot sleep" in subject.info.problem
            leave_free(1)
        assert subject.write("three")["memory"] == ["one", "three"]

        host.sh(f"rm {STORAGE}/filler")
        assert subject.sleep().memory_bytes > 40 * 2**20
        assert subject.facts() == ["one", "three"]
        assert subject.info.problem is None
