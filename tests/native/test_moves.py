import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import control
from fleetspec.contract.metering import Tokens
from fleetspec.scheduler.migration import bundles
from fleetspec.scheduler.snapshots import blobs
from fleetspec.scheduler.state import itemization
from fleetspec.ssh.errors import RefusedError
from tests.native.hosts import CLERK
from tests.support.waiting import eventually


@pytest.fixture
def site(sites):
    site = sites()
    site.start()
    site.write("one")
    return site


def test_a_drain_takes_disk_checkpoints_and_ledger_and_leaves_nothing(site):
    site.call("alpha", control.CHECKPOINT, instance=CLERK, snapshot="then")
    pinned = site.call("alpha", control.PIN, instance=CLERK, snapshot="then")
    site.write("two")
    action, before = site.act("pending"), site.call("alpha", control.INSTANCE, instance=CLERK)
    site.apply(alpha="draining")

    after = site.call("beta", control.INSTANCE, instance=CLERK)
    assert (site.owners(), after.id, after.generation) == (["beta"], before.id, before.generation)
    assert site.facts() == ["one", "two"]
    assert pinned in site.call("beta", control.SNAPSHOTS, instance=CLERK)
    assert not any(each.problem for each in site.call("beta", control.VERIFY, instance=CLERK))
    (shown,) = site.call("beta", control.ACTIONS, id=action.id)
    assert (shown.action, shown.intent.body) == (action, b"planted arguments")
    assert site.call("alpha", control.ACTIONS, closed=True) == []
    assert list((site.root / "alpha-storage").glob("[!t]*/*/key")) == []
    assert not any(site.call(name, control.HEALTH).unsettled for name in ("alpha", "beta"))

    site.write("three", host="beta")
    site.apply(alpha="active", beta="draining")
    assert (site.owners(), site.facts(host="alpha")) == (["alpha"], ["one", "two", "three"])


def test_users_move_by_shard_with_their_forks(sites):
    site = sites({"per_user": {"max": 9}})
    users = [f"{CLERK}/{key}" for key in ("ann@example.com", "Ann/../x", "b")]
    ids = [site.start(user) for user in users]
    site.start(fork := f"{CLERK}/fork-1", forked_from=ids[0])
    for name in (*users, fork):
        site.write(len(name), name)
    site.apply(alpha="draining")
    assert site.call("alpha", control.INSTANCES) == []
    assert all(site.facts(name) == [str(len(name))] for name in (*users, fork))


@pytest.mark.parametrize(
    ("victim", "step", "owners"),
    [
        ("alpha", "checkpoint.sealed", ["alpha"]),
        ("alpha", "move.held", ["alpha"]),
        ("alpha", "move.ceded", []),  # beta's, and it serves once it is told
        ("beta", "move.taken", ["beta"]),
        ("beta", "move.placed", ["beta"]),
    ],
)
def test_a_scheduler_killed_in_a_move_leaves_one_owner(site, victim, step, owners):
    action, moves = site.act("pending"), site.prepare(alpha="draining").moves
    with site.dying(victim, step):
        assert len(site.move(moves)) == 1
    assert site.owners() == owners
    facts = ["one"]
    for host in owners:
        site.write("two", host=host)
        facts.append("two")
    site.apply()
    assert (site.owners(), site.facts()) == (["beta"], facts)
    assert [shown.action for shown in site.call("beta", control.ACTIONS)] == [action]


@pytest.mark.parametrize(("step", "erased"), [("move.held", True), ("move.ceded", False)])
def test_erasure_names_the_copies_of_an_unfinished_move(site, step, erased):
    moves = site.prepare(alpha="draining").moves
    with site.dying("alpha", step):
        site.move(moves)
    done = site.command("agent", "erase", CLERK, "--yes", fails=True)
    assert (f"erased {CLERK}" in done.stdout) == erased
    assert "beta: its copy from an unfinished move" in str(done.exception)
    site.apply()
    if not erased:
        assert site.facts() == ["one"]
    assert site.command("agent", "erase", CLERK, "--yes").stdout == f"erased {CLERK}\n"
    assert list(site.root.glob("*-storage/[!t]*/**/key")) == []


def test_requests_wait_under_a_hold_which_ends_with_its_operator(site):
    site.prepare(alpha="draining")
    site.call("alpha", control.DEPART, unit=CLERK, final=True)
    waiting = ThreadPoolExecutor().submit(site.call, "alpha", control.INSTANCE, instance=CLERK)
    with pytest.raises(TimeoutError):
        waiting.result(0.5)
    site.lock_hosts()
    assert waiting.result(30).host == "alpha"
    with pytest.raises(RefusedError, match="no longer held"):
        site.call("alpha", control.CEDE, unit=CLERK, to="beta")


def test_a_unit_is_not_ceded_if_its_ledger_changed_after_it_was_packed(site):
    action = site.act("unknown")
    site.prepare(alpha="draining")
    with site.connect("alpha") as alpha:
        ids = alpha.call(control.DEPART, control.DEPART.request(unit=CLERK, final=True))
    site.call("alpha", control.PACK, unit=CLERK, instances=tuple(ids), final=True)
    site.call("alpha", control.RESOLVE, id=action.id, happened=True)
    with pytest.raises(RefusedError, match="changed while it was copied"):
        site.call("alpha", control.CEDE, unit=CLERK, to="beta")
    site.apply()
    assert site.call("beta", control.ACTIONS, id=action.id)[0].action.state == "done"


def test_a_damaged_copy_is_refused_and_the_source_stays_the_owner(site):
    site.call("alpha", control.CHECKPOINT, instance=CLERK)
    moves = site.prepare(alpha="draining").moves
    (pack,) = (site.root / "alpha-storage").glob("instances/*/packs/*")
    with site.connect("alpha") as alpha, site.connect("beta") as beta:
        ids = alpha.call(control.DEPART, control.DEPART.request(unit=CLERK, final=False))
        asked = control.PACK.request(unit=CLERK, instances=tuple(ids), final=False)
        beta.call(control.EXPECT, alpha.call(control.PACK, asked)[0])
    (docked,) = (site.root / "beta-storage").glob("arriving/*/*/packs")
    (docked / pack.name).write_bytes(pack.read_bytes()[:-1])
    assert "does not match its recorded SHA-256" in site.move(moves)[0]
    eventually(lambda: site.owners() == ["alpha"])
    site.apply()
    assert site.facts() == ["one"]


def test_a_template_brings_its_own_copy_of_an_artifact_that_was_built_otherwise(site, tmp_path):
    alpha, beta = (site.schedulers[name].host for name in ("alpha", "beta"))
    for host, built in ((alpha, b"then"), (beta, b"now")):
        for name, content in (("image-1", built), ("guest-1", b"the same")):
            (host.storage.artifacts / name).mkdir(parents=True)
            (host.storage.artifacts / name / "drive.squashfs").write_bytes(content)
    (alpha.storage.templates / "a-1").mkdir()
    (alpha.storage.templates / "a-1/memory").write_bytes(bytes(2**23) + b"end")
    places = ["templates/a-1", *(f"templates/a-1/artifacts/{n}-1" for n in ("image", "guest"))]
    wanted = {place: bundles._as_here(alpha, place) for place in places}
    missing = bundles.missing(beta, wanted)
    assert len(missing) == 2
    for name in missing:
        blobs.seal(*bundles.sources(alpha, wanted)[name], tmp_path / name)
    bundles.install(beta, wanted, tmp_path, beta.storage.scratch())
    assert (beta.storage.artifact_for("a-1", "image-1") / "drive.squashfs").read_bytes() == b"then"
    assert (beta.storage.artifacts / "image-1/drive.squashfs").read_bytes() == b"now"
    assert (beta.storage.templates / "a-1/memory").read_bytes() == bytes(2**23) + b"end"
    for place in ("artifacts/firecracker-1", "artifacts/scheduler-1", "templates/../x", "/etc"):
        assert not bundles.are_confined({place: wanted["templates/a-1"]})


def test_an_instance_that_returns_is_served_while_something_remembers_its_departure(site):
    departed = site.schedulers["alpha"].on(CLERK, lambda _, instance: asyncio.sleep(0, instance))
    site.apply(alpha="draining")
    site.write("two", host="beta")
    site.apply(alpha="active", beta="draining")
    assert departed.moved_to == "beta"
    assert site.facts(host="alpha") == ["one", "two"]


def test_what_a_user_spent_today_moves_along_and_counts_once(site, monkeypatch):
    monkeypatch.setattr(itemization, "DAY", 10**10)  # No day ends during the test.
    owner = itemization.Owner(
        "sales", "clerk", site.call("alpha", control.INSTANCE, instance=CLERK).id
    )

    def spend(name, tokens):
        async def work(metering):
            metering.meter.users.add_tokens(owner, "large", Tokens(input=tokens))
            await metering.write()
            return metering.meter.users.today(owner.instance, "tokens")

        scheduler = site.schedulers[name]
        return scheduler.do(work(scheduler.host.metering))

    for name in site.schedulers:
        site.restart(name)
    spend("alpha", 5)
    site.apply(alpha="draining")
    assert spend("beta", 2) == 7
    site.apply(alpha="active", beta="draining")
    assert spend("alpha", 1) == 8
    site.restart("alpha")
    assert spend("alpha", 0) == 8
    used = site.call("alpha", control.USE, since=0).agents
    assert [use.tokens["large"].input for use in used if use.tokens] == [6]
