"""Sealed files, keys and manifests, on real files."""

import itertools
import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.host import Boot
from fleetspec.contract.manifest import Disk, Manifest
from fleetspec.scheduler.snapshots import digests, frames, identity
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.vault import KEY, MANIFEST, Vault, check_disk_in_place
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import OperationError

OLD, NEW = b"o" * 32, b"n" * 32
INSTANCE, SNAPSHOT = "a" * 16, "b" * 16
MIB = 2**20

extents = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)).map(lambda p: (p[0], sum(p))))


def covered(spans):
    return {point for start, end in spans for point in range(start, end)}


@pytest.fixture
def vault(tmp_path):
    vault = Vault(tmp_path / INSTANCE, "fleet", "team", Keyring([OLD]))
    vault.create()
    vault.path(SNAPSHOT).mkdir()
    vault.write_manifest(
        Manifest(
            id=SNAPSHOT,
            kind="checkpoint",
            fleet="fleet",
            tenant="team",
            instance=INSTANCE,
            instance_name="team/bot",
            generation=3,
            parent=None,
            reason="asked",
            created=1.5,
            consistency="crash",
            boot=Boot(image="image-1", command=("run",), memory=MIB, disk=MIB),
            template=None,
            disk=Disk(size=MIB, digest=None),
            artifacts={},
            stored_bytes=0,
        )
    )
    return vault


def reopened(vault, *keys, fleet="fleet", tenant="team"):
    return Vault(vault.directory, fleet, tenant, Keyring(list(keys or [OLD])))


@given(extents, extents)
def test_extent_arithmetic_agrees_with_sets(first, second):
    first, second = files.merged(first), files.merged(second)
    assert all(a[1] < b[0] for a, b in itertools.pairwise(first))
    assert covered(files.without(first, second)) == covered(first) - covered(second)
    assert covered(files.chunks(first, 4)) == covered(first)


@pytest.mark.parametrize("name", [MANIFEST, KEY])
@pytest.mark.parametrize("bit", [0x01, 0x20, 0x80])
def test_every_byte_of_a_manifest_and_a_key_is_protected(vault, name, bit):
    path = vault.path(SNAPSHOT, name) if name == MANIFEST else vault.directory / name
    sound, opened = path.read_bytes(), reopened(vault)
    for position in range(len(sound)):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ bit]) + sound[position + 1 :])
        with pytest.raises(OperationError, match=str(path)):
            opened.read_manifest(SNAPSHOT) if name == MANIFEST else opened.key


@pytest.mark.parametrize("other", ["fleet", "tenant"])
def test_a_snapshot_stays_in_its_fleet_and_tenant_even_under_the_same_key(vault, other):
    with pytest.raises(OperationError, match=f"belongs to the {other} "):
        reopened(vault, **{other: "elsewhere"}).read_manifest(SNAPSHOT)


def test_a_snapshot_and_a_key_stay_with_their_instance(vault):
    moved = Vault(
        vault.directory.rename(vault.directory.with_name("c" * 16)), "fleet", "team", Keyring([OLD])
    )
    with pytest.raises(OperationError, match="belongs to the instance"):
        moved.read_manifest(SNAPSHOT)
    with pytest.raises(OperationError, match="another instance's"):
        _ = moved.key


def test_after_a_rotation_only_the_new_key_opens_it(vault):
    key = vault.key
    with pytest.raises(OperationError, match="list the earlier one"):
        reopened(vault, NEW).read_manifest(SNAPSHOT)
    reopened(vault, NEW, OLD).rekey([SNAPSHOT])
    assert reopened(vault, NEW + b"\r\n").key == key
    assert reopened(vault, NEW).read_manifest(SNAPSHOT).generation == 3
    with pytest.raises(OperationError):
        _ = reopened(vault, OLD).key


def test_a_rotation_does_not_vouch_for_a_tampered_manifest(vault):
    path = vault.path(SNAPSHOT, MANIFEST)
    path.write_bytes(path.read_bytes().replace(b'"generation":3', b'"generation":4'))
    reopened(vault, NEW, OLD).rekey([SNAPSHOT])
    with pytest.raises(OperationError, match="does not match its signature"):
        reopened(vault, NEW, OLD).read_manifest(SNAPSHOT)


def test_a_sealed_file_is_small_and_opens_only_under_its_key(tmp_path):
    content = [b"a secret " * 10_000, b"", os.urandom(100)]
    sealed = frames.seal(tmp_path / "file", OLD, content)
    assert (sealed.sha256, sealed.size < 1000) == (digests.of_file(tmp_path / "file"), True)
    assert content[2] not in (tmp_path / "file").read_bytes()
    assert list(frames.unseal(tmp_path / "file", OLD)) == content
    with pytest.raises(OperationError, match="does not open"):
        list(frames.unseal(tmp_path / "file", NEW))


def test_a_disk_in_place_is_hashed_again_only_when_it_may_have_changed(tmp_path):
    disk = tmp_path / "disk"
    disk.write_bytes(b"data" + bytes(MIB))
    recorded = Disk(size=MIB + 4, digest=digests.of_sparse(disk), stamp=files.stamp(disk))
    rotten = msgspec.structs.replace(recorded, digest="0" * 64)
    check_disk_in_place(disk, rotten, always=False)
    with pytest.raises(OperationError, match="not the disk"):
        check_disk_in_place(disk, rotten, always=True)

    with (tmp_path / "copy").open("wb") as sparse:
        sparse.write(b"data")
        sparse.truncate(MIB + 4)
    check_disk_in_place(tmp_path / "copy", recorded, always=False)
    with pytest.raises(OperationError, match="not the disk"):
        check_disk_in_place(
            tmp_path / "copy", msgspec.structs.replace(recorded, digest=None), always=False
        )


def test_a_link_left_by_a_jailed_process_is_not_followed(tmp_path):
    (tmp_path / "secret").write_text("host's")
    (tmp_path / "link").symlink_to("secret")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "pipe"):
        with pytest.raises(OSError, match=name):
            files.open_regular(tmp_path / name)


def test_identity_follows_from_the_instances_key():
    first, again, other = (identity.of(key, "bot") for key in (OLD, OLD, NEW))
    assert (first.machine_id, first.ssh_public) == (again.machine_id, again.ssh_public)
    assert first.machine_id != other.machine_id and first.ssh_public != other.ssh_public
