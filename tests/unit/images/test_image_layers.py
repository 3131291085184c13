import gzip
import lzma
import struct
import tarfile

import pytest

from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, kernel, squashfs
from fleetspec.images.archive import Directory, File, Link

PACKAGED = 1_700_000_000


@pytest.fixture
def merge(tmp_path):
    """Lays entries over a small system, and returns each member with its content."""
    layer = tmp_path / "layer.tar"
    with archive.create(layer) as tar:
        for name in ("./", "./usr", "./usr/bin", "./var", "./run"):
            archive.add(tar, name, Directory(), PACKAGED)
        archive.add(tar, "./bin", Link("usr/bin"), PACKAGED)
        archive.add(tar, "./var/run", Link("/run"), PACKAGED)
        archive.add(tar, "./usr/bin/perl", File(b"perl"), PACKAGED)
        twin = tarfile.TarInfo("./usr/bin/perl5")
        twin.type, twin.linkname = tarfile.LNKTYPE, "./usr/bin/perl"
        tar.addfile(twin)

    def merged(entries):
        squashfs.merge(tmp_path / "merged.tar", layer, entries)
        with tarfile.open(tmp_path / "merged.tar") as tar:
            assert len(set(tar.getnames())) == len(tar.getnames())
            return {m.name: (m, tar.extractfile(m).read() if m.isreg() else None) for m in tar}

    return merged


def test_packaged_files_keep_their_times(merge):
    members = merge({"usr/bin/tool": File(b"ours")})
    assert members["usr/bin/perl"][0].mtime == members["usr/bin"][0].mtime == PACKAGED


def test_other_content_of_the_same_size_gets_another_time(merge):
    times = [merge({"app.py": File(code)})["app.py"][0].mtime for code in (b"a=1", b"a=2", b"a=1")]
    assert times[0] == times[2] != times[1]


def test_a_copy_follows_the_links_of_the_image(merge):
    members = merge({"bin/tool": File(b"tool"), "var/run/app/file": File(b"file")})
    assert members["bin"][0].issym()
    assert members["usr/bin/tool"][1] == b"tool"
    assert members["run/app/file"][1] == b"file"


def test_replacing_a_file_spares_its_hard_links(merge):
    members = merge({"usr/bin/perl": File(b"ours")})
    assert (members["usr/bin/perl"][1], members["usr/bin/perl5"][1]) == (b"ours", b"perl")


@pytest.mark.parametrize("name", ["usr/bin", "bin", "usr/bin/perl/below"])
def test_a_file_and_a_directory_cannot_replace_each_other(merge, name):
    with pytest.raises(UsageError, match="give `copy` another destination"):
        merge({name: File(b"")})


def test_modules_follow_what_they_depend_on(tmp_path):
    (tmp_path / "modules.builtin").write_text("kernel/fs/ext4/ext4.ko\n")
    for name, depends in {"net": "net-failover,ext4", "net_failover": "base", "base": ""}.items():
        code = f"\0depends={depends}\0".encode()
        (tmp_path / f"{name}.ko.xz").write_bytes(lzma.compress(code))
    modules = kernel.modules(tmp_path, ["ext4", "net", "base"])
    assert list(modules) == ["base", "net_failover", "net"]
    assert modules["base"] == b"\0depends=\0"
    with pytest.raises(FleetspecError, match="has no module overlay"):
        kernel.modules(tmp_path, ["overlay"])


def test_the_elf_is_found_through_the_boot_header(tmp_path):
    payload = gzip.compress(b"\x7fELF kernel")
    header = bytearray(3 * 512 + 40)
    header[0x1F1] = 2
    struct.pack_into("<II", header, 0x248, 40, len(payload))
    (tmp_path / "vmlinuz").write_bytes(header + payload + b"signature")
    kernel.unpack(tmp_path / "vmlinuz", tmp_path / "vmlinux")
    assert (tmp_path / "vmlinux").read_bytes() == b"\x7fELF kernel"
