"""`agent upgrade` and `verify`'s check of guests, over real schedulers whose VMs are stand-ins."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest

from fleetspec.client import restarts
from fleetspec.contract import control
from fleetspec.images import packages
from fleetspec.scheduler.lifecycle import templates, wake
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.verify import checks
from tests.support import specs

CURRENT = {"guest": specs.ARTIFACTS.guest, "firecracker": specs.ARTIFACTS.firecracker}
MEMORIES = {
    "1": CURRENT,
    "2": CURRENT | {"guest": "guest-0"},
    "3": CURRENT | {"firecracker": "fc-0"},
    "4": None,
}


@pytest.fixture
def site(sites, monkeypatch):
    """Three sleepers and a stopped instance. A template's id is the name of its guest."""
    monkeypatch.setattr(templates, "read", lambda path: SimpleNamespace(guest=path.name))
    site = sites({"count": 4})
    for key, memory in MEMORIES.items():
        site.start(f"sales/clerk/{key}")
        if memory:
            site.schedulers["alpha"].on(f"sales/clerk/{key}", put_to_sleep_on(memory))
    return site


def put_to_sleep_on(memory):
    async def change(host, instance):
        versions = {"template": memory["guest"], "firecracker": memory["firecracker"]}
        await instance.commit(state="asleep", **versions)

    return change


@pytest.fixture
def cold_starts(monkeypatch):
    """The keys that were started cold. The agent with a key in `broken` does not come up."""
    started = SimpleNamespace(keys=[], broken=set())

    async def bring_up(host, instance, *, cold=False):
        if instance.row.key in started.broken:
            raise OperationError("failed", "the guest did not boot")
        if cold:
            started.keys.append(instance.row.key)
            await put_to_sleep_on(CURRENT)(host, instance)
        return mock.MagicMock()

    monkeypatch.setattr(wake, "bring_up", bring_up)
    return started


def test_only_instances_on_an_earlier_guest_or_firecracker_restart(site, cold_starts):
    assert "add --yes" in str(site.command("agent", "upgrade", fails=True).exception)
    done = json.loads(site.command("agent", "upgrade", "--yes", "--json").stdout)
    assert done == {"restarted": ["sales/clerk/2", "sales/clerk/3"], "failed": {}}
    assert "No instance runs on an earlier" in site.command("agent", "upgrade").stdout
    assert cold_starts.keys == ["2", "3"]


def test_a_failure_spares_the_agents_other_instances(site, cold_starts):
    cold_starts.broken.add("2")
    said = str(site.command("agent", "upgrade", "--yes", fails=True).exception)
    assert "the guest did not boot" in said
    assert "sales/clerk/3: it was not tried, because sales/clerk/2 failed" in said
    assert cold_starts.keys == []


def test_a_failure_spares_the_hosts_of_later_waves(site, cold_starts):
    site.spec |= {"groups": {"default": {}}, "rollout": [{"group": "default", "batch": 1}]}
    cold_starts.broken.add("2")
    outdated = restarts.outdated
    # Only alpha has instances, so beta is made to list the same ones.
    with (
        site.connect("alpha") as alpha,
        mock.patch.object(restarts, "outdated", return_value=outdated(alpha, None)),
    ):
        done = site.command("agent", "upgrade", "--yes", fails=True)
    assert done.stdout == "Wave 1 of 2 (default): alpha\n"
    assert "The upgrade stopped: 1 failed in group default" in str(done.exception)


def test_a_misspelt_agent_is_not_taken_for_an_upgraded_one(site):
    said = str(site.command("agent", "upgrade", "sales/clerc", fails=True).exception)
    assert "did you mean `sales/clerk`" in said


def test_verify_reports_pending_updates_and_instances_on_an_earlier_guest(site, monkeypatch):
    answers = [["the guest lacks security updates"]]
    monkeypatch.setattr(packages, "pending_updates", lambda *_: answers.pop())
    *_, check = checks.for_fleet(specs.load(site.spec), {})

    def findings(name):
        target = SimpleNamespace(
            host=SimpleNamespace(kvm=True),
            desired=SimpleNamespace(config=SimpleNamespace(artifacts=specs.ARTIFACTS)),
            observed=SimpleNamespace(instances=site.call(name, control.INSTANCES)),
        )
        return list(check(None, target))

    assert findings("beta") == ["the guest lacks security updates"]
    assert "memory of 1 instance; apply, and run `fleetspec agent upgrade`" in findings("alpha")[1]
