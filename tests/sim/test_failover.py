"""Failover between three hosts, with the real lifecycle and backups over a fake object store."""

import pytest

from fleetspec.contract import control
from fleetspec.scheduler.failover import deadline, service, watch
from tests.sim import bucket, failovers, fleets, moves, releases
from tests.sim.fleets import AFTER, back_up, eventually, owner, owners, through
from tests.sim.internals import Refused
from tests.support import specs

ONE = "sales/crowd/1"
TAKEOVER_SECONDS = 1.6 * AFTER


@pytest.fixture
def start(simulate):
    def start(*args, **options):
        sim = simulate(fleets.spec(*args, **options))
        sim.world.has_failover = True
        sim.advance(20)
        return sim

    return start


def others(sim, host):
    return [each for each in sim.hosts.values() if each is not host]


def test_a_lost_hosts_instance_comes_back_with_its_memory_and_its_later_writes(start):
    sim = start()
    lost = owner(sim, ONE)
    lost.write(ONE, "backed up")
    back_up(lost)
    before = lost.write(ONE, "only logged")
    lost.reboot(600)
    sim.advance(0.9 * AFTER)
    assert owners(sim, ONE) == []
    sim.advance(0.7 * AFTER)
    for door in others(sim, lost):
        reply = through(sim, door, ONE)
        assert (reply.instance_id, reply.memory) == (
            before.instance_id,
            {"backed up", "only logged"},
        )
    assert sim.guests.replayed == ["only logged"]
    assert f"its host {lost.name} was lost" in owner(sim, ONE).info(ONE).notice
    assert {"host lost", "failover"} <= {alert["event"] for alert in sim.alerts}
    heir = owner(sim, ONE)
    assert heir.call(control.HEALTH).takeovers[ONE] == lost.name
    assert "`fleetspec lock` keeps them here" in str(heir.call(control.STATUS).warnings)

    sim.advance(600)
    assert lost.call(control.HEALTH).standing == "member"
    assert through(sim, lost, ONE, "afterwards").disk == ["backed up", "only logged", "afterwards"]
    assert owners(sim, ONE) == [heir]
    assert [path.name for path in lost.storage.glob("superseded/*/*")] == [before.instance_id]


def test_a_restore_is_backed_up_soon_so_that_a_failover_does_not_undo_it(start):
    sim = start(backup=fleets.BACKUP | {"every": "1d"})
    lost = owner(sim, ONE)
    lost.write(ONE, "clean")
    lost.call(control.CHECKPOINT, instance=ONE, snapshot="clean")
    lost.write(ONE, "poison")
    back_up(lost)
    lost.call(control.RESTORE, instance=ONE, snapshot="clean")
    sim.advance(90)
    lost.reboot(600)
    sim.advance(2 * AFTER)
    assert through(sim, others(sim, lost)[0], ONE).disk == ["clean"]


def test_an_instance_that_was_never_backed_up_is_rebuilt_from_its_log(start):
    sim = start(backup=fleets.BACKUP | {"every": "1d"})
    lost = owner(sim, ONE)
    for fact in "abc":
        lost.write(ONE, fact)
    lost.reboot(600)
    sim.advance(TAKEOVER_SECONDS)
    assert through(sim, others(sim, lost)[0], ONE).disk == ["a", "b", "c"]


@pytest.mark.parametrize("fault", [each for each in bucket.FAULTS if each != "flaky"])
def test_an_outage_of_the_bucket_stops_no_agent_and_moves_nothing(start, fault):
    sim = start(durable="host")
    home = owner(sim, ONE)
    for host in sim.hosts.values():
        host.bucket_fault = fault
    for number in range(30):
        home.write(ONE, f"fact {number}")
        if number == 15:
            home.crash()
        sim.advance(10)
    assert "its host lease is not being renewed" in str(home.call(control.STATUS).problems)
    fleets.heal(sim)
    for _ in range(3 * AFTER):
        sim.advance(1)
        assert owners(sim, ONE) == [home]
    assert [host.call(control.HEALTH).failovers for host in sim.hosts.values()] == [0, 0, 0]


@pytest.mark.parametrize("reaches_peers", [True, False])
def test_a_host_that_alone_lacks_the_bucket_stops_before_another_takes_over(start, reaches_peers):
    sim = start()
    cut_off = owner(sim, ONE)
    cut_off.write(ONE, "before")
    cut_off.machine(ONE).guest.holds = 1
    machine = cut_off.machine(ONE)
    fleets.isolate(sim, cut_off)
    if reaches_peers:
        sim.partitions.clear()
    sim.advance(0.8 * AFTER)
    assert (owners(sim, ONE), machine.alive) == ([], False)
    with pytest.raises(Refused, match="could not renew its host lease"):
        cut_off.request(ONE)
    assert eventually(sim, others(sim, cut_off)[0], ONE).disk == ["before"]
    fleets.heal(sim)
    assert eventually(sim, cut_off, ONE).disk == ["before"]


def test_a_host_that_returns_before_any_takeover_goes_on_with_its_memory(start):
    sim = start()
    home = owner(sim, ONE)
    home.write(ONE, "kept")
    home.machine(ONE).guest.holds = 1
    fleets.isolate(sim, home)
    sim.advance(0.8 * AFTER)
    fleets.heal(sim)
    sim.advance(AFTER)
    assert home.info(ONE).state in ("awake", "asleep") and home.events("wake")
    assert (home.request(ONE).memory, sim.guests.replayed) == ({"kept"}, [])


def test_a_partition_between_hosts_alone_changes_nothing(start):
    sim = start()
    home = owner(sim, ONE)
    fleets.isolate(sim, home)
    home.bucket_fault = None
    sim.advance(5 * AFTER)
    assert owners(sim, ONE) == [home]


def test_a_paused_scheduler_serves_nothing_when_it_goes_on(start):
    sim = start()
    paused = owner(sim, ONE)
    paused.write(ONE, "before")
    paused.pause(2 * AFTER)
    queued = paused.begin_request(ONE, "queued")
    sim.advance(TAKEOVER_SECONDS)
    assert through(sim, others(sim, paused)[0], ONE, "after").disk == ["before", "after"]
    assert queued.wait() and not queued.succeeded


def test_an_orderly_reboot_backs_up_and_has_the_peers_wait(start):
    sim = start(durable=None)
    home = owner(sim, ONE)
    home.write(ONE, "before the reboot")
    home.call(control.CLOSE)
    home.reboot(service.ABSENCE_SECONDS + 600)
    sim.advance(service.ABSENCE_SECONDS - AFTER)
    assert owners(sim, ONE) == []
    assert eventually(sim, others(sim, home)[0], ONE).memory == {"before the reboot"}


def test_a_second_loss_takes_the_first_ones_instances_along(start):
    sim = start()
    first = owner(sim, ONE)
    first.write(ONE, "first")
    back_up(first)
    first.reboot(2000)
    sim.advance(TAKEOVER_SECONDS)
    second = owner(sim, ONE)
    generation = second.write(ONE, "second").generation
    second.reboot(1000)
    sim.advance(TAKEOVER_SECONDS)
    reply = owner(sim, ONE).request(ONE)
    assert reply.disk == ["first", "second"] and reply.generation > generation
    sim.advance(2000)
    assert [through(sim, door, ONE).disk for door in sim.hosts.values()] == [reply.disk] * 3


def test_only_what_fits_is_taken_and_the_rest_waits_for_its_host(simulate):
    def host(name):
        given = specs.host(name, storage={"reserve": "0%", "overcommit": 1})
        return given | {"capacity": given["capacity"] | {"disk": "8GiB"}}

    spec = fleets.spec({name: host(name) for name in ("alpha", "beta")})
    del spec["tenants"]["sales"]["agents"]["desk"]
    spec["tenants"]["sales"]["agents"]["crowd"]["count"] = 4
    sim, names = simulate(spec), [f"sales/crowd/{number}" for number in range(1, 5)]
    sim.advance(20)
    lost, survivor = sim.hosts.values()
    lost.reboot(600)
    sim.advance(2 * AFTER)
    assert sum(owners(sim, name) == [survivor] for name in names) == 3
    assert "1 instance or shard of the lost alpha" in str(survivor.call(control.STATUS).problems)
    sim.advance(600)
    assert sorted(owner(sim, name).name for name in names) == ["alpha", "beta", "beta", "beta"]
    assert survivor.call(control.STATUS).problems == ()


def test_no_host_outside_the_tenants_selection_or_draining_takes_anything(start):
    hosts = {name: specs.host(name, labels={"zone": "a"}) for name in (*fleets.HOSTS, "delta")}
    hosts["gamma"]["labels"], hosts["delta"]["state"] = {"zone": "b"}, "draining"
    sim = start(hosts, tenant={"hosts": {"labels": {"zone": "a"}}})
    sim.hosts["alpha"].reboot(600)
    sim.advance(2 * AFTER)
    assert {owner(sim, name).name for name in failovers.NAMES} == {"beta"}


def test_a_survivor_gets_the_lost_hosts_share_of_the_budget(start):
    sim = start(("alpha", "beta"), tenant={"budget": {"awake": 10}})
    lost, survivor = sim.hosts.values()
    assert survivor.call(control.STATUS).tenants[0].budget.awake == 5
    lost.reboot(600)
    sim.advance(TAKEOVER_SECONDS)
    assert survivor.call(control.STATUS).tenants[0].budget.awake == 10


def lose_sleepers(start, count):
    sim = start(("alpha", "beta"))
    lost, survivor = sim.hosts.values()
    names = fleets.users_on(sim, lost, count + 1)
    for name in names[:count]:
        lost.write(name, name)
        lost.call(control.SLEEP, instance=name)
    back_up(lost)
    lost.reboot(3600)
    return sim, survivor, names


def test_a_sleeper_is_fetched_at_its_first_request_without_waiting_for_the_others(start):
    sim, survivor, (*sleepers, new) = lose_sleepers(start, 12)
    stalled = sim.pause_at("failover.recorded", skip=1)
    assert sim.kernel.run(2 * AFTER, lambda: owners(sim, new))
    assert survivor.request(sleepers[-1]).memory == {sleepers[-1]}
    assert survivor.request(new).disk == []
    with pytest.raises(Refused, match="still listing"):
        survivor.call(control.ERASURE, instance=new)
    stalled.resume()
    sim.advance(30)
    cold = {info.name for info in survivor.call(control.INSTANCES) if info.cold}
    assert cold == set(sleepers[:-1])
    back_up(survivor)
    assert survivor.request(sleepers[0]).memory == {sleepers[0]}


def test_a_name_is_not_taken_for_new_while_a_record_cannot_be_read(start):
    sim, survivor, (sound, damaged, _) = lose_sleepers(start, 2)
    for name in sim.store.names("names/"):
        sim.store.delete(name)
    record = sim.store.names("records/")[0]
    saved, sim.store.objects[record] = sim.store.objects[record], (b"damaged", 0)
    sim.advance(TAKEOVER_SECONDS)
    with pytest.raises(Refused, match="still listing"):
        survivor.request(damaged)
    assert f"give it up by deleting {record}" in str(survivor.call(control.STATUS).problems)
    sim.store.objects[record] = saved
    assert [eventually(sim, survivor, name).disk for name in (sound, damaged)] == [
        [sound],
        [damaged],
    ]


def test_a_fork_is_taken_over_and_erased_with_its_parent(start):
    sim = start(("alpha", "beta"))
    lost = owner(sim, ONE)
    (survivor,) = others(sim, lost)
    lost.write(ONE, "shared")
    (fork,) = lost.call(control.FORK, instance=ONE)
    back_up(lost)
    lost.write(fork.name, "its own")
    lost.reboot(3600)
    assert sim.kernel.run(2 * AFTER, lambda: owners(sim, ONE))
    assert survivor.request(fork.name).disk == ["shared", "its own"]
    sim.advance(10)
    assert set(survivor.call(control.ERASURE, instance=ONE).names) == {ONE, fork.name}
    back_up(survivor)
    assert [
        name for name in sim.store.names() if name.startswith(("records", "inst", "names"))
    ] == []


def test_an_apply_that_was_planned_before_a_failover_does_not_settle_it_away(start):
    sim = start()
    lost = owner(sim, ONE)
    lost.reboot(600)
    sim.advance(2 * AFTER)
    with pytest.raises(Refused, match="a failover has happened since the plan"):
        owner(sim, ONE).call(control.SETTLE, failovers=0)
    assert len(owners(sim, ONE)) == 1


def test_an_instance_that_was_just_moved_is_not_claimed_from_its_lost_source(start):
    sim = start()
    source = owner(sim, ONE)
    target, third = others(sim, source)
    source.write(ONE, "moved")
    with sim.operator():
        moves.copy(source, target, ONE, final=True)
        source.call(control.CEDE, unit=ONE, to=target.name)
        source.reboot(600)
        target.call(control.TAKE, unit=ONE)
    sim.advance(3 * AFTER)
    assert (owners(sim, ONE), target.request(ONE).memory) == ([target], {"moved"})
    assert ONE not in third.call(control.HEALTH).takeovers


def test_a_host_without_failover_takes_its_lease_away(start):
    sim = start()
    home = owner(sim, ONE)
    directories, images = releases.render(fleets.spec(failover=None), sim.secrets)
    (reload,) = sim.begin_reloads({home.name: directories[home.name]}, images)
    reload.result()
    sim.advance(5 * AFTER)
    assert (owners(sim, ONE), len(sim.store.names("leases/"))) == ([home], 2)


@pytest.mark.parametrize("seed", range(6))
def test_a_schedule_on_three_hosts_breaks_no_rule(seed):
    outcome = failovers.run(seed)
    assert outcome.violations == [], "\n".join(outcome.journal)


@pytest.mark.parametrize(
    ("owner", "name", "faulty"),
    [
        (deadline, "SERVED_SHARE", 2.0),
        (watch.Watch, "start_again", lambda _: None),
    ],
)
@pytest.mark.full
def test_the_schedules_find_a_fault_that_is_put_in(monkeypatch, owner, name, faulty):
    monkeypatch.setattr(owner, name, faulty)
    found = (kind for seed in range(300) for kind, _ in failovers.run(seed).violations)
    assert "double_owners" in found
