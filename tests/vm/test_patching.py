"""Memory outlasts a new Firecracker release and a real upgrade of the host's kernel."""

import shutil

import pytest

from fleetspec.contract import control
from fleetspec.images import cache
from fleetspec.lab import firecracker
from tests.support import kernel_mirror, kernels, lab_host

pytestmark = pytest.mark.full


@pytest.fixture
def lab(site):
    lab = site.bare()
    with kernels.one_patch_behind(lab, lab.hosts[0]):
        yield lab


@pytest.fixture
def host(lab):
    host = lab_host.Host(lab)
    yield host
    host.disconnect()


def test_memory_from_the_oldest_release_and_an_earlier_kernel_still_runs(lab, host):
    """The second release is the lab's, so FLEETSPEC_LAB_FIRECRACKER decides how far the move is."""
    oldest = firecracker.stand_in()
    shutil.copyfile(oldest.archive, lab.directory / "oldest.tgz")
    (lab.directory / "secrets/token").write_text(lab_host.TOKEN)
    with lab.edit() as fleet:
        own = fleet["firecracker"]
        fleet["firecracker"] = {
            "version": oldest.version,
            "archive": "oldest.tgz",
            "sha256": cache.sha256(oldest.archive),
            "allow_unsupported": True,
        }
        fleet["groups"], fleet["hosts"][host.name]["group"] = {"east": {}}, "east"
        fleet["images"] = {"subject": lab.copy_agent("subject")}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "60s"}}
        secrets = {"API_TOKEN": {"file": "secrets/token"}}
        agent = {"image": "subject", "count": 2, "suspend": "manual", "secrets": secrets}
        fleet["tenants"]["demo"]["agents"] = {"subject": agent}
    lab.run("apply", "--yes")
    sleeper, runner = host.agent("demo/subject/1"), host.agent("demo/subject/2")
    sleeper.write("one")
    sleeper.checkpoint("early")
    sleeper.write("two")
    sleeper.sleep()
    with lab.edit() as fleet:
        fleet["firecracker"] = own
    lab.run("apply", "--yes")
    host.disconnect()
    runner.write("awake")
    assert sleeper.info.firecracker.startswith(f"firecracker-{oldest.version}-")
    assert runner.info.firecracker.startswith(f"firecracker-{own['version']}-")

    earlier = kernels.running(lab, host.name)
    host.disconnect()
    with kernel_mirror.offering(lab, host.name) as later:
        assert kernel_mirror.installed(lab, host.name) == []
        patch = ("host", "reboot", "--group", "east", "--patch", "--yes")
        said = lab.run(*patch, timeout=1800).stdout
        assert kernel_mirror.installed(lab, host.name) == [later]
    assert kernels.running(lab, host.name) == later != earlier
    assert f"The kernel goes from {earlier} to {later}, so none loses its memory." in said
    assert (sleeper.facts(), runner.facts()) == (["one", "two"], ["awake"])
    sleeper.sleep()
    assert sleeper.manifest()["template"]["platform"]["kernel"] == later
    assert sleeper.manifest("early")["template"]["platform"]["kernel"] == earlier
    sleeper.call(control.RESTORE, snapshot="early")
    assert sleeper.facts() == ["one"]
