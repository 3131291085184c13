"""The lock's Debian package versions, against the real apt and a mirror in a directory."""

import re
import shutil

import pytest

from fleetspec import images, spec
from fleetspec.errors import FleetspecError
from fleetspec.images import apt, packages
from fleetspec.placement.lockfile import read_lock
from tests.support.command import fleetspec
from tests.support.debian import KERNEL

SPEC = """\
version: 1
name: patched
guest: {{mirror: "{mirror}"}}
hosts:
  one: {{address: one.example, capacity: {{vcpus: 2, memory: 4GiB, disk: 50GiB}}}}
images:
  app: {{debian: {{packages: [python3], mirror: "{mirror}"}}, command: [run]}}
  web: {{debian: {{packages: [nginx], mirror: "{mirror}"}}, command: [run]}}
tenants:
  team:
    key: {{env: TEAM_KEY}}
    agents: {{bot: {{image: app}}}}
"""


@pytest.fixture
def fleet(tmp_path, signer, monkeypatch):
    monkeypatch.setattr(apt, "DEFAULT_MIRROR", (tmp_path / "official/debian").as_uri())
    (tmp_path / "fleet").mkdir()
    (tmp_path / "fleet/fleet.yaml").write_text(SPEC.format(mirror=signer.mirror(tmp_path)))
    return spec.load(tmp_path / "fleet")


@pytest.fixture
def publish_fixes(tmp_path, signer):
    def publish(versions, place="debian-security"):
        signer.publish(tmp_path / place, "trixie-security", versions)

    return publish


def names(fleet, pins):
    common, by_image = images.artifact_names(fleet, pins)
    return {"guest": common.guest, **by_image}


def renamed(fleet, before, after):
    return {name for name, _ in names(fleet, before).items() ^ names(fleet, after).items()}


def test_the_lock_records_the_date_and_versions_and_only_an_update_renews_them(
    fleet, publish_fixes
):
    def lock(*options):
        fleetspec("lock", "-f", fleet.directory, *options)
        return read_lock(fleet).inputs

    first, key = lock(), packages.image_key(fleet.images["app"].debian)
    assert re.fullmatch(r"trixie@\d{4}-\d\d-\d\d", first[key])
    expected = dict.fromkeys(("base-files", "libssl3", "libstdc++6", "python3"), "1")
    assert packages.versions(first, key) == expected
    publish_fixes({"libssl3": "1+deb13u1"})
    assert lock() == lock("--locked") == first
    updated = lock("--update")
    assert packages.versions(updated, key) == expected | {"libssl3": "1+deb13u1"}
    assert renamed(fleet, first, updated) == {"app", "guest"}


def test_an_update_takes_only_what_it_names(fleet, publish_fixes):
    first = images.pins.resolve(fleet, {})
    publish_fixes({"libssl3": "2"})
    assert renamed(fleet, first, images.pins.resolve(fleet, first, ["guest"])) == {"guest"}


def test_an_update_that_finds_nothing_new_keeps_the_date(fleet):
    pins = {
        key: re.sub("@.*", "@2020-01-01", v) for key, v in images.pins.resolve(fleet, {}).items()
    }
    assert images.pins.resolve(fleet, pins, []) == pins


def test_a_new_fleet_does_not_share_the_name_of_a_stale_build(fleet, publish_fixes):
    earlier = images.pins.resolve(fleet, {})
    publish_fixes({KERNEL: "2", "nginx": "2"})
    assert renamed(fleet, earlier, images.pins.resolve(fleet, {})) == {"guest", "web"}


def test_a_lock_without_versions_keeps_its_images_until_the_update(fleet):
    old = {f"image/{name}": artifact for name, artifact in names(fleet, {}).items()}
    upgraded = images.pins.resolve(fleet, old)
    assert renamed(fleet, {}, upgraded) == {"guest"}
    assert images.pins.resolve(fleet, upgraded) == upgraded
    app, _ = packages.pending_updates(fleet, upgraded)
    assert "versions of the image app; run `fleetspec lock --update app`" in app
    assert renamed(fleet, upgraded, images.pins.resolve(fleet, upgraded, [])) == {"app", "web"}


def test_renaming_an_image_keeps_its_packages(fleet, publish_fixes):
    pins = images.pins.resolve(fleet, {})
    publish_fixes({"nginx": "2"})
    file = fleet.directory / "fleet.yaml"
    file.write_text(file.read_text().replace("web:", "site:"))
    assert images.pins.resolve(spec.load(file), pins) == pins


def test_only_later_versions_of_installed_packages_are_pending(fleet, publish_fixes):
    pins = images.pins.resolve(fleet, {})
    publish_fixes({"libssl3": "1~older", "udev": "2", "curl": "2"})
    assert list(packages.pending_updates(fleet, pins)) == []
    publish_fixes({KERNEL: "1.10"})
    (finding,) = packages.pending_updates(fleet, pins)
    assert f"lacks security updates ({KERNEL} 1.10); run `fleetspec lock --update guest`" in finding
    assert list(packages.pending_updates(fleet, images.pins.resolve(fleet, pins, []))) == []


@pytest.mark.parametrize("place", ["debian-security", "debian", "official/debian-security"])
def test_a_mirror_always_gets_the_security_suite(fleet, tmp_path, publish_fixes, place):
    shutil.rmtree(tmp_path / "debian-security")
    publish_fixes({"libssl3": "2"}, place)
    assert apt.sources("trixie", fleet.guest.mirror) == [
        f"deb {fleet.guest.mirror} trixie main",
        f"deb {(tmp_path / place).as_uri()} trixie-security main",
    ]


def test_a_security_suite_that_is_missing_or_unsigned_is_an_error(fleet, tmp_path):
    (tmp_path / "debian-security/dists/trixie-security/InRelease").unlink()
    with pytest.raises(FleetspecError, match="cannot read the suite trixie-security at file:"):
        images.pins.resolve(fleet, {})


def test_an_unknown_package_is_named(fleet):
    file = fleet.directory / "fleet.yaml"
    file.write_text(file.read_text().replace("nginx", "ngnix"))
    with pytest.raises(FleetspecError, match=r"(?s)the image web.*check the package names.*ngnix"):
        images.pins.resolve(spec.load(file), {})
