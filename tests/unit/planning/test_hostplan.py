"""The decisions of plan and apply that need no host."""

import io
import tarfile
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.contract.control import Health, InstanceInfo
from fleetspec.contract.host import PerUser
from fleetspec.errors import UsageError
from fleetspec.planning import history, losses, observed, planfile, preflight
from tests.support.plans import FIT, FLEET, TENANT_KEY, intent_in, plan_for, release_of


@pytest.fixture(scope="module")
def intent(tmp_path_factory):
    return intent_in(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def desired(intent):
    return intent.desired["one"]


def instance(name, state="asleep", **more):
    tenant, agent, key = [*name.split("/"), ""][:3]
    return InstanceInfo(
        name=name, tenant=tenant, agent=agent, key=key, host="one", state=state, **more
    )


@pytest.mark.parametrize(
    ("difference", "remedy"),
    [
        ({"system": "fedora 42"}, "install Debian 12"),
        ({"architecture": "aarch64"}, "use an x86_64"),
        ({"systemd": False}, "systemd as init"),
        ({"controllers": None}, "unified_cgroup_hierarchy=1"),
        ({"controllers": frozenset({"cpu", "pids"})}, "cgroup_disable=memory"),
        ({"virtualisation": False}, "turn on virtualisation"),
        ({"kvm": False}, "modprobe kvm_intel"),
        ({"tun": False}, "modprobe tun"),
        ({"mount_options": frozenset({"ro"})}, "remount it without ro"),
        ({"free_bytes": 5}, "free some space"),
        ({"in_the_way": "/var/lib/fleetspec"}, "move it"),
    ],
)
def test_each_preflight_failure_names_its_remedy(desired, difference, remedy):
    machine = replace(FIT, **difference)
    (problem,) = preflight.problems(machine, desired.config, pushes_artifacts=True)
    assert remedy in problem


def test_a_storage_path_too_long_for_sockets_is_refused(desired):
    config = msgspec.structs.replace(desired.config, storage="/" + "s" * 80)
    (problem,) = preflight.problems(FIT, config, pushes_artifacts=True)
    assert "shorten `storage.path` by" in problem


def test_smt_and_no_reflinks_only_warn(intent):
    plan = plan_for(intent, machine=replace(FIT, smt=True, reflinks=False))
    assert (plan.state, len(plan.warnings)) == ("unchanged", 2)


def test_ubuntu_gets_the_libraries_for_its_python(intent):
    (push,) = plan_for(intent, machine=replace(FIT, system="ubuntu 24.04")).pushes
    assert push.endswith("-py3.12")


def test_a_full_host_still_takes_an_apply_that_pushes_nothing(intent):
    assert plan_for(intent, machine=replace(FIT, free_bytes=0), confirmed=False).has_changes


@pytest.mark.parametrize(("features", "reflinks"), [("13", True), ("9", False), ("", None)])
def test_reflinks_are_read_from_the_xfs_superblock(features, reflinks):
    lines = ["filesystem xfs", f"xfs_features  {features}", "end yes"]
    assert observed.parse(lines).machine.reflinks is reflinks


def test_an_answer_that_is_cut_short_is_not_taken_for_a_bare_host():
    assert observed.parse(["system debian 13"]) is None


def test_the_scheduler_is_restarted_or_reloaded_by_what_it_reports(intent, desired):
    runtime = desired.config.runtime
    assert plan_for(intent).scheduler is None
    old = Health(version="0", digest="old", runtime=runtime)
    assert plan_for(intent, health=old).scheduler == "reload"
    older = Health(version="0", digest="old", runtime="old")
    assert plan_for(intent, health=older).scheduler == "restart"
    assert plan_for(intent, health=None).scheduler == "restart"


def test_a_host_of_a_newer_fleetspec_is_refused(intent):
    assert "upgrade" in plan_for(intent, from_newer_version=True).refusals[0]


def test_sleepers_on_an_older_firecracker_are_counted(intent, desired):
    instances = [
        instance("demo/notes/1", firecracker="firecracker-1.15.0-0"),
        instance("demo/notes/2", firecracker=desired.config.artifacts.firecracker),
    ]
    assert plan_for(intent, instances=instances).sleepers_on_older_firecracker == 1


@pytest.mark.parametrize(
    ("present", "lost"),
    [
        ([instance("demo/notes/1"), instance("demo/gone", "new")], []),
        ([instance("demo/notes/3", declared=False)], ["demo/notes/3"]),
        ([instance("demo/old/2"), instance("demo/old/x", forked_from="demo/old/2")], []),
        ([instance("other/old/2")], ["other/old/2"]),
        ([instance("demo/old/1"), instance("demo/notes/1")], ["demo/old/1"]),
        (
            [
                instance("demo/notes/3"),
                instance("demo/notes/x", forked_from="demo/notes/3"),
                instance("demo/notes/y", forked_from="demo/notes/x"),
            ],
            ["demo/notes/3", "demo/notes/x", "demo/notes/y"],
        ),
    ],
)
def test_what_is_destroyed_allows_for_renames_and_forks(desired, present, lost):
    agent = msgspec.structs.replace(desired.agents["demo/notes"], renamed_from=("old",))
    assert [each.name for each in losses.doomed(present, [agent])] == lost


def test_allow_destroy_covers_an_instance_or_an_agent_but_no_mere_prefix():
    names = ("demo/notes/12", "demo/notes", "demo", "demo/note", "demo/notes/1")
    assert [losses.covers(name, "demo/notes/12") for name in names] == [True] * 2 + [False] * 3


def test_the_digest_follows_secrets_and_is_keyed_for_each_host(desired):
    known = release_of(desired)
    assert release_of(desired).digest == known.digest
    assert release_of(desired, secret=b"another").digest != known.digest
    assert release_of(desired, key=b"another").listing[TENANT_KEY] != known.listing[TENANT_KEY]
    assert release_of(desired, secret=None, on_host=known.listing).digest == known.digest


def test_the_archive_keeps_secrets_private(desired):
    with tarfile.open(fileobj=io.BytesIO(release_of(desired).archive())) as tar:
        modes = {member.mode for member in tar if member.name.startswith("secrets")}
        assert tar.extractfile(TENANT_KEY).read() == b"a tenant's key"
    assert modes == {0o600, 0o700}


def test_a_saved_plan_goes_stale_when_more_would_happen(intent):
    was = msgspec.structs.replace(plan_for(intent), switch=True)
    assert planfile.staleness(was, was) is None
    for more in ({"destroys": ("demo/x",)}, {"secrets": {TENANT_KEY: "changed"}}, {"before": "x"}):
        assert planfile.staleness(was, msgspec.structs.replace(was, **more))
    blind = msgspec.structs.replace(was, secrets_not_compared=(TENANT_KEY,))
    now = msgspec.structs.replace(was, secrets={TENANT_KEY: "changed"})
    assert planfile.staleness(blind, now) is None


def test_a_plan_of_the_first_format_opens_and_a_later_one_is_refused(tmp_path):
    text = (
        '{"kind": "fleetspec-plan", "format": 1, "fleet": "tiny", "spec": "0", "groups": [],'
        ' "waves": [], "hosts": {"one": {"host": "one", "group": "g", "state": "unchanged"}}}'
    )
    path = tmp_path / "plan"
    path.write_text(text)
    assert planfile.read(path).hosts["one"].state == "unchanged"
    path.write_text(text.replace('"format": 1', '"format": 2'))
    with pytest.raises(UsageError, match="upgrade fleetspec"):
        planfile.read(path)


@given(st.binary(max_size=100) | st.just(b'{"a":' + b"[" * 100_000))
def test_anything_else_is_refused_as_a_plan(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "not-a-plan"
    path.write_bytes(data)
    with pytest.raises(UsageError, match="not a saved plan"):
        planfile.read(path)


def test_saving_a_plan_overwrites_nothing_but_a_plan(intent):
    plan = planfile.Plan(
        kind="fleetspec-plan", format=1, fleet="tiny", spec="", groups=(), waves=(), hosts={}
    )
    with pytest.raises(UsageError, match="is not a plan"):
        planfile.write(plan, intent.fleet.path)
    assert intent.fleet.path.read_text() == FLEET


def test_commit_time_decides_where_the_other_commit_is_unknown(tmp_path):
    ours, theirs = history.Commit(id="a" * 40, time=1), history.Commit(id="b" * 40, time=2)
    assert history.commit_of(tmp_path) is None
    assert history.is_older(tmp_path, ours, theirs)
    assert not history.is_older(tmp_path, theirs, ours)


def test_users_instances_are_kept_by_a_rename_and_doomed_with_their_agent_or_shard(desired):
    def agent(name, owner="one", **more):
        per_user = PerUser(max=9, owners=(owner,) * 64)
        notes = desired.agents["demo/notes"]
        return msgspec.structs.replace(notes, name=name, keys=(), per_user=per_user, **more)

    users = [instance("demo/notes/Ann"), instance("demo/notes/ann")]
    assert losses.doomed(users, [agent("notes")]) == []
    assert losses.doomed(users, [agent("clerk", renamed_from=("notes",))]) == []
    assert losses.doomed(users, [agent("clerk")]) == users
    assert losses.doomed(users, [agent("notes", owner="two")]) == users


def test_no_apply_destroys_an_instance_in_quarantine(intent):
    plan = plan_for(intent, instances=[instance("demo/gone", quarantined=True)])
    assert (plan.state, "quarantined" in plan.refusals[0]) == ("refused", True)
