"""Locked builds and notices of updates, with the real apt and mmdebstrap and a small web mirror."""

import socket
import time
from types import SimpleNamespace

import pytest

from fleetspec import images, spec
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, cache, guest, packages, updates
from tests.support import specs
from tests.support.debian import KERNEL, PACKAGES
from tests.support.web import serving

pytestmark = pytest.mark.usefixtures("empty_cache")

FIRST = dict.fromkeys(PACKAGES, "1")
OF_THE_GUEST = ("python3", "libssl3", "libstdc++6", "busybox-static", KERNEL)


@pytest.fixture
def mirror(tmp_path, signer, monkeypatch):
    pages = {}

    def publish(suite, versions, write=signer.publish):
        write(tmp_path / "mirror" / ("debian" + suite.removeprefix("trixie")), suite, versions)
        pages.update({f"/{path}": data for path, data in specs.tree(tmp_path / "mirror").items()})

    with serving(pages) as site:
        monkeypatch.setenv(apt.MIRROR_VARIABLE, f"{site.url}/debian")
        monkeypatch.setattr(apt, "DEFAULT_MIRROR", f"{site.url}/official")
        monkeypatch.setattr(apt, "DEBIAN_KEYRING", signer.apt_config.parent / "trusted/archive.gpg")
        monkeypatch.setattr(updates, "PATIENCE_SECONDS", 120)  # A busy machine must not time out.
        publish("trixie", FIRST)
        publish("trixie-security", {"base-files": "1"})
        yield SimpleNamespace(publish=publish, pages=pages, requests=site.requests)


def fleet_with(*wanted):
    image = {"debian": {"packages": list(wanted)}, "command": ["run"]}
    return specs.load(specs.document(images={"web": image}))


def locked_at_version_1(fleet):
    """The pins that the mirror gave at first, written out because a lookup is slow."""
    pins = {}
    for each in packages.package_sets(fleet):
        names = ("base-files", "nginx") if each.images else OF_THE_GUEST
        pins |= each.lines("2020-01-01", dict.fromkeys(names, "1"))
    return pins


def later(monkeypatch, seconds):
    clock = SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)
    monkeypatch.setattr(updates, "time", clock)


@pytest.mark.full
def test_a_second_operator_builds_the_locked_versions_until_the_update(mirror, signer, tmp_path):
    def unpacked(pins, scratch):
        scratch.mkdir()
        guest.fetch_packages(scratch, None, packages.versions(pins, packages.guest_key(fleet)))
        files = (*scratch.glob("root/lib*"), *scratch.glob("kernel/linux-*"))
        return {file.name: file.read_text() for file in files if file.is_file()}

    fleet = fleet_with("nginx")
    mirror.publish("trixie", FIRST, signer.publish_real)
    pins = images.pins.resolve(fleet, {})
    mirror.publish("trixie-security", {KERNEL: "2", "libssl3": "1:2~rc+b1"}, signer.publish_real)
    first = {"libssl3": "1", "libstdc++6": "1", "linux-image-1-cloud-amd64": "1"}
    assert unpacked(pins, tmp_path / "locked") == first
    second = {"libssl3": "1:2~rc+b1", "libstdc++6": "1", "linux-image-2-cloud-amd64": "2"}
    assert unpacked(images.pins.resolve(fleet, pins, []), tmp_path / "updated") == second


@pytest.mark.parametrize(("name", "package"), [("guest", KERNEL), ("web", "nginx")])
def test_a_build_refuses_a_version_that_the_mirror_has_dropped(mirror, name, package):
    fleet = fleet_with("nginx")
    pins = locked_at_version_1(fleet)
    mirror.publish("trixie", FIRST | {package: "2"})
    common, by_image = images.artifact_names(fleet, pins)
    refusal = f"no longer has {package} 1, which .* `fleetspec lock --update {name}`"
    with pytest.raises(FleetspecError, match=refusal):
        images.build(fleet, by_image.get(name, common.guest), pins=pins)
    assert not list(cache.root().glob("*/[!.]*"))


def test_updates_in_either_suite_are_noted_and_the_answer_is_kept_for_hours(mirror, monkeypatch):
    fleet = fleet_with("nginx")
    pins = locked_at_version_1(fleet)
    assert updates.notices(fleet, pins) == []
    mirror.publish("trixie-security", {KERNEL: "1.10", "libssl3": "2", "base-files": "1~older"})
    mirror.publish("trixie", FIRST | {"nginx": "2", "curl": "2"})
    mirror.requests.clear()
    later(monkeypatch, updates.ANSWER_LIFETIME - 600)
    assert (updates.notices(fleet, pins), mirror.requests) == ([], [])
    later(monkeypatch, updates.ANSWER_LIFETIME)
    assert updates.notices(fleet, pins) == [
        "the guest is behind the mirror in 2 Debian packages (the kernel, libssl3); "
        "run `fleetspec lock --update guest` and apply",
        "the image web is behind the mirror in 1 Debian package (nginx); "
        "run `fleetspec lock --update web` and apply",
    ]
    assert updates.notices(fleet, images.pins.resolve(fleet, pins, [])) == []


def test_a_version_that_the_spec_names_is_not_behind(mirror):
    mirror.publish("trixie-security", {"nginx": "2"})
    fleet = fleet_with("nginx=1")
    assert updates.notices(fleet, locked_at_version_1(fleet)) == []


def test_security_updates_are_noted_even_if_the_rest_cannot_be_read(mirror, monkeypatch):
    fleet = fleet_with("nginx")
    pins = locked_at_version_1(fleet)
    mirror.publish("trixie-security", {"nginx": "2"})
    del mirror.pages["/debian/dists/trixie/InRelease"]
    behind, failure = updates.notices(fleet, pins)
    assert behind.startswith("the image web is behind")
    assert "could not check for Debian updates: the mirror of trixie cannot be read" in failure
    mirror.publish("trixie", FIRST)
    assert updates.notices(fleet, pins) == [behind, failure]
    later(monkeypatch, updates.FAILURE_LIFETIME)
    assert updates.notices(fleet, pins) == [behind]


def test_a_silent_mirror_is_given_up(mirror, monkeypatch):
    monkeypatch.setattr(updates, "PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(apt.MIRROR_VARIABLE, f"http://127.0.0.1:{silent.getsockname()[1]}/d")
        fleet = fleet_with("nginx")
        (notice,) = updates.notices(fleet, locked_at_version_1(fleet))
    assert "could not check for Debian updates: the mirror of trixie took over 0.5 s" in notice
    assert mirror.requests == []


def test_a_damaged_answer_and_a_cache_that_cannot_be_written_do_no_harm(mirror, empty_cache):
    fleet = fleet_with("nginx")
    pins = locked_at_version_1(fleet)
    mirror.publish("trixie-security", {"nginx": "2"})
    (notice,) = updates.notices(fleet, pins)
    (answer,) = empty_cache.glob("updates/*")
    answer.write_bytes(b'{"at": \xff')
    assert updates.notices(fleet, pins) == [notice]
    answer.unlink()
    answer.mkdir()
    assert updates.notices(fleet, pins) == [notice]


def test_versions_that_are_not_locked_are_not_asked_about(mirror):
    fleet = fleet_with("nginx")
    assert updates.notices(fleet, {}) == []
    (notice,) = updates.notices(fleet, {"image/web": images.artifact_names(fleet)[1]["web"]})
    assert "lacks the package versions of the image web" in notice
    assert mirror.requests == []


def test_without_apt_only_a_lookup_fails(tmp_path, monkeypatch):
    fleet = spec.load(specs.write(tmp_path, specs.document()))
    assert specs.run("lock", "-f", tmp_path).returncode == 0
    monkeypatch.setenv("PATH", str(tmp_path))
    specs.write(tmp_path, specs.document({"clerk": {"count": 2}}))
    assert specs.run("lock", "-f", tmp_path).returncode == 0
    refused = specs.run("lock", "--update", "-f", tmp_path)
    assert refused.returncode == 1
    assert "has no apt; run `fleetspec build --out DIR`" in refused.stderr
    (notice,) = updates.notices(fleet, locked_at_version_1(fleet))
    assert "could not check for Debian updates: this machine has no apt" in notice
