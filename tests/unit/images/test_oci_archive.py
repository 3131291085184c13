"""Container images from archives, through the lock."""

import json

import pytest

from fleetspec.errors import FleetspecError
from tests.support import oci
from tests.support.image_fleets import Fleet, versioned
from tests.support.oci import Layout, entry, tar_of

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path / "fleet")


def docker_save(tmp_path, content):
    oci.copy(content, f"docker-archive:{tmp_path}/to.tar:app:1")
    return (tmp_path / "to.tar").read_bytes()


@pytest.mark.parametrize("how", [None, "gzip", "zstd", "xz"])
@pytest.mark.parametrize("kind", ["docker", "oci"])
def test_an_archive_is_read_however_it_was_saved(fleet, tmp_path, kind, how):
    content = docker_save(tmp_path, versioned("1")) if kind == "docker" else versioned("1")
    fleet.saved(oci.compressed(content, how) if how else content)
    assert "input oci/web ./my%20app.tar@sha256:" in fleet.lock()
    assert fleet.built() == "1"


def test_an_archive_of_docker_25_has_both_lists_and_lacks_other_platforms(fleet):
    saved = Layout()
    ours = saved.image(tar_of(entry("version", b"1")), Cmd=["serve"])
    config, layer, _ = list(saved.files)[1:]
    index = saved.index(Layout().image(arch="arm64"), ours, saved.image(arch="unknown"))
    listed = [{"Config": config, "Layers": [layer], "RepoTags": ["app:1"]}]
    saved.files["./manifest.json"] = json.dumps(listed).encode()
    assert fleet.saved(saved.archive(index)).built() == "1"


def test_a_tag_chooses_among_the_images_of_an_archive(fleet):
    saved = Layout()
    tagged = [
        saved.image(tar_of(entry("version", tag.encode())), Cmd=["serve"])
        | {"annotations": {"io.containerd.image.name": f"localhost/app:{tag}"}}
        for tag in "12"
    ]
    content = saved.archive(*tagged)
    assert (
        "several images; write PATH:TAG with one of 'localhost/" in fleet.saved(content).refusal()
    )
    assert "no such tag" in fleet.saved(content, ":app:3").refusal()
    assert fleet.saved(content, ":app:2").built() == "2"


def test_a_replaced_archive_is_reported_and_never_built_under_the_old_pin(fleet):
    first = fleet.saved(versioned("1")).lock()
    assert fleet.saved(versioned("1", compression="zstd")).lock("--update") == first
    assert "run `fleetspec lock --update web`" in fleet.saved(versioned("2")).run("lock").stderr
    with pytest.raises(FleetspecError, match="no longer holds the pinned image"):
        fleet.built()
    fleet.lock("--update")
    assert fleet.built() == "2"
    (fleet.directory / "my app.tar").unlink()
    assert (fleet.run("lock").stderr, fleet.built()) == ("", "2")


def test_a_changed_layer_in_an_archive_is_found_out(fleet, tmp_path):
    content = docker_save(tmp_path, versioned("genuine")).replace(b"genuine", b"changed")
    with pytest.raises(FleetspecError, match="layer 1 does not match its digest"):
        fleet.saved(content).built()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole tar"),
        (oci.compressed(versioned("1"), "gzip")[:-20], "not a whole tar"),
        (oci.compressed(versioned("1"), "zstd")[:-20], "not a whole tar"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 64, "not a whole tar"),
        (tar_of(entry("bin/sh")), "not with `export`"),
        (tar_of(entry("manifest.json", b"{")), "manifest is not valid"),
        (tar_of(entry("manifest.json", b'[{"Config": "/etc/hostname"}]')), "lacks '/etc/hostname'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_saved_image_is_refused(fleet, content, message):
    assert message in fleet.saved(content).refusal()


@pytest.mark.parametrize("written", ["./a", "a.tar.gz", "docker-archive:a", "oci-archive:/a:b:1"])
def test_an_archive_need_not_exist_until_it_is_pinned(fleet, written):
    assert fleet.uses(written).run("validate").returncode == 0
    assert "is not a file; make it with `docker save`" in fleet.refusal()
