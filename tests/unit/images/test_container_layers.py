"""Flattening a container image's layers."""

import io
import posixpath
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.images import extraction, layers, squashfs
from fleetspec.images.archive import File
from fleetspec.images.extraction import ImageError
from tests.support.oci import compressed, directory, entry, hard_link, symlink, tar_of

# cap_net_bind_service and cap_dac_override: its bytes are no UTF-8, and hold a line feed.
CAPABILITY = b"\x01\x00\x00\x02\x0a\x84\x00\x00" + bytes(12)


def flattened(*contents, added=None):
    """Each layer is a list of entries, or bytes."""
    with tempfile.TemporaryDirectory() as work:
        paths = [Path(work, str(number)) for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else tar_of(*content))
        layers.flatten(Path(work, "flat"), paths, added or {})
        return Path(work, "flat").read_bytes()


def listed(flat):
    """Files by their content, links by their target, directories as None."""
    with tarfile.open(fileobj=io.BytesIO(flat)) as tar:
        assert len(set(tar.getnames())) == len(tar.getnames())
        return {
            m.name: m.linkname if m.issym() else None if m.isdir() else tar.extractfile(m).read()
            for m in tar
        }


OLD = [entry("a/old", b"1"), entry("a/sub/old", b"2"), entry("b", b"3")]
CASES = {
    "a whiteout hides a file": (OLD, [entry("a/sub/.wh.old"), entry(".wh.b")], {"a/old": b"1"}),
    "a whiteout hides a tree": (OLD, [entry(".wh.a")], {"b": b"3"}),
    "a whiteout of nothing": ([], [entry("a/.wh.b"), entry(".wh..."), entry(".wh.")], {}),
    "a whiteout spares its own layer": (
        OLD,
        [entry("a/new", b"4"), entry("b", b"5"), entry(".wh.a"), entry(".wh.b")],
        {"a/new": b"4", "b": b"5"},
    ),
    "an opaque directory, marked last": (
        OLD,
        [entry("a/sub/new", b"4"), entry("a/.wh..wh..opq")],
        {"a/sub/new": b"4", "b": b"3"},
    ),
    "an opaque directory in place of a link spares the link's target": (
        [*OLD[:1], symlink("c", "a")],
        [directory("c"), entry("c/.wh..wh..opq"), entry("c/new", b"4")],
        {"a/old": b"1", "c/new": b"4"},
    ),
    "a directory again keeps its files": (OLD[:1], [directory("./a/")], {"a/old": b"1"}),
    "files and directories replace each other": (
        OLD,
        [entry("a", b"4"), directory("b"), entry("b/c", b"5")],
        {"a": b"4", "b/c": b"5"},
    ),
    "entries follow linked directories": (
        [entry("usr/bin/old"), symlink("bin", "usr/bin"), symlink("usr/run", "/run")],
        [entry("bin/new", b"1"), entry("bin/.wh.old"), entry("usr/run/pid", b"2")],
        {"bin": "usr/bin", "usr/run": "/run", "usr/bin/new": b"1", "run/pid": b"2"},
    ),
    "a file replaces a link, not its target": (
        [entry("a", b"1"), symlink("b", "a")],
        [entry("b", b"2")],
        {"a": b"1", "b": b"2"},
    ),
    "no link leads above the root": (
        [symlink("up", "../../..")],
        [entry("up/x", b"1"), entry("/y", b"2")],
        {"up": "../../..", "x": b"1", "y": b"2"},
    ),
    "hard links outlive their first name": (
        [entry("m", b"1"), hard_link("a", "m"), entry("n", b"2"), hard_link("z", "./n")],
        [hard_link("b", "/m"), entry(".wh.m"), entry("n", b"3")],
        {"a": b"1", "b": b"1", "n": b"3", "z": b"2"},
    ),
    "devices are left out": (OLD[2:], [entry("b", kind=tarfile.CHRTYPE)], {}),
    "layers without an end mark": (b"", tar_of(entry("a", b"1"))[:513], {"a": b"1"}),
}


@pytest.mark.parametrize("case", CASES)
def test_layers_lie_over_each_other(case):
    *contents, expected = CASES[case]
    found = listed(flattened(*contents))
    assert {name: value for name, value in found.items() if value is not None} == expected


def test_an_image_cannot_keep_out_our_file():
    flat = flattened([entry("ours/x"), symlink("link", "ours")], added={"ours": File(b"1")})
    assert listed(flat) == {"link": "ours", "ours": b"1"}


def test_the_drive_keeps_owners_modes_capabilities_and_links(tmp_path):
    attributes = {
        "SCHILY.xattr.security.capability": CAPABILITY.decode(errors="surrogateescape"),
        "SCHILY.xattr.trusted.overlay.opaque": "y",
        "SCHILY.xattr.com.apple.provenance": "x",
    }
    odd = "caf\u00e9 \udcff" + "n" * 150
    ping = entry("ping", b"1", mode=0o4750, uid=3_000_000, gid=7, pax_headers=attributes)
    lower = [directory("home", uid=5, mode=0o1700), ping, hard_link("also", "ping")]
    (tmp_path / "flat").write_bytes(flattened(lower, [entry(f"home/{odd}", b"2", mtime=-1)]))
    squashfs.pack(tmp_path / "drive", tmp_path / "flat")
    back = subprocess.check_output(["sqfs2tar", tmp_path / "drive"])
    with tarfile.open(fileobj=io.BytesIO(back)) as tar:
        program, home = tar.getmember("also"), tar.getmember("home")
        assert tar.getmember("ping").linkname == "also"
        assert tar.extractfile(f"home/{odd}").read() == b"2"
    assert (program.mode, program.uid, program.gid) == (0o4750, 3_000_000, 7)
    assert (home.mode, home.uid, program.mtime) == (0o1700, 5, ping[0].mtime)
    kept = {key: value for key, value in program.pax_headers.items() if "xattr" in key}
    assert kept == dict([next(iter(attributes.items()))])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ([entry("a/../../x")], "leads out of the image"),
        ([hard_link("x", "../x")], "leads out of the image"),
        ([hard_link("x", "/etc/hostname")], "hard link to no file"),
        ([directory("a"), hard_link("a/x", "a")], "hard link to no file"),
        ([symlink("a", "b"), symlink("b", "a"), entry("a/x")], "loop of links"),
        ([entry("a"), entry("a/x")], "under a file"),
        ([entry("\x1b" * 256)], r"^'\\x1b.* in layer 1 is a path that Linux cannot have"),
        ([entry("a/" * 300 + "x")], "256 directories deep"),
        ([entry("a", uid=2**32)], "owner"),
        ([entry("a", pax_headers={"comment": "x" * 2**22})], "header is over 4MiB"),
        (tar_of(entry("a", bytes(700)))[:1000], "ends within 'a'"),
        (tar_of(entry("a"))[:512] + b"x" * 512, "header is damaged"),
        (b"<html>", "not a whole tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer_is_refused(layer, message):
    with pytest.raises(ImageError, match=message):
        flattened(layer)


def test_limits_count_over_all_layers(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_ENTRIES", 3)
    monkeypatch.setattr(extraction, "MAX_BYTES", 10)
    with pytest.raises(ImageError, match="more than 3 files"):
        flattened([entry("a/b")], [entry("c/d")])
    with pytest.raises(ImageError, match="make the image smaller"):
        flattened([entry("a", bytes(6))], [entry("b", bytes(6))])


@pytest.mark.parametrize("how", ["gzip", "zstd"])
def test_decompression_stops_at_the_limit(tmp_path, how):
    with pytest.raises(ImageError, match="make the image smaller"):
        extraction.expand(io.BytesIO(compressed(bytes(2**23), how)), tmp_path / "out", 2**21)
    assert (tmp_path / "out").stat().st_size <= 2**21


def test_zstd_is_read_across_frames_and_skippable_ones(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0.."
    frames = skippable + compressed(b"one ", "zstd") + skippable + compressed(b"two", "zstd")
    extraction.expand(io.BytesIO(frames), tmp_path / "out", 2**20)
    assert (tmp_path / "out").read_bytes() == b"one two"


PARTS = st.sampled_from(["a", "a", "b", "b", "c", "..", "", ".wh.a", ".wh..wh..opq"])
PATHS = st.lists(PARTS, min_size=1, max_size=3).map("/".join)
ENTRIES = st.one_of(
    *(st.builds(kind, PATHS) for kind in (entry, directory)),
    *(st.builds(kind, PATHS, PATHS) for kind in (symlink, hard_link)),
)


@given(st.lists(st.lists(ENTRIES, max_size=4), max_size=3))
def test_any_layers_give_a_plain_tree_or_a_refusal(contents):
    try:
        flat = flattened(*contents)
    except ImageError:
        return
    tree = listed(flat)
    for name in tree:
        assert set(name.split("/")) <= {"a", "b", "c"}
        assert {"": None, **tree}[posixpath.dirname(name)] is None
    assert flattened(flat) == flat
