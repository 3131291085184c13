"""Timers, budgets and refusals, in virtual time."""

import msgspec
import pytest

from fleetspec.contract import control
from tests.sim.internals import Refused
from tests.sim.scenarios import CLERK, HOOKS, checkpoints, spec


def refusal(attempt, *arguments, **fields):
    with pytest.raises(Refused) as raised:
        attempt(*arguments, **fields)
    return raised.value.code, str(raised.value)


def change_cpu(sim):
    sim.host.platform = msgspec.structs.replace(sim.host.platform, cpu="Another CPU (6-2-1)")
    sim.crash()


def test_an_agent_sleeps_when_idle_and_not_while_busy(simulate):
    sim = simulate(spec(suspend={"idle_after": "10s"}))
    sim.begin_request(CLERK, "a fact", seconds=40).result()
    sim.machine(CLERK).guest.holds = 1
    sim.advance(40)
    assert (sim.info(CLERK).state, sim.events("sleep")) == ("awake", [])
    sim.machine(CLERK).guest.holds = 0
    sim.advance(5)
    assert sim.info(CLERK).state == "awake"
    sim.advance(15)
    assert sim.info(CLERK).state == "asleep"
    assert sim.request(CLERK).memory == {"a fact"}


def test_twenty_sleeps_with_writes_between_lose_nothing(sim):
    facts = [f"fact-{number}" for number in range(20)]
    for fact in facts:
        sim.write(CLERK, fact)
        sim.call(control.SLEEP, instance=CLERK)
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk, reply.generation) == (set(facts), facts, 21)


def test_a_herd_causes_one_wake_and_requests_during_sleeps_are_all_answered(sim):
    sim.request(CLERK)
    sim.call(control.SLEEP, instance=CLERK)
    herd = [sim.begin_request(CLERK) for _ in range(50)]
    assert {request.result().generation for request in herd} == {2}
    operations = []
    for number in range(40):
        if number % 8 == 0:
            operations.append(sim.begin_call(control.SLEEP, instance=CLERK))
        operations.append(sim.begin_request(CLERK, f"fact-{number}"))
        sim.advance(0.02)
    for operation in operations:
        operation.result()
    assert len(sim.request(CLERK).memory) == 40


def test_checkpoints_and_drills_follow_the_policy_and_a_pin_outlasts_it(simulate):
    policy = {"every": "10s", "keep": {"within": "1s"}, "drill": {"every": "1h"}}
    sim = simulate(spec(snapshots=policy))
    sim.write(CLERK, "a fact")
    sim.call(control.CHECKPOINT, instance=CLERK, snapshot="mine")
    sim.advance(40)
    sim.call(control.SLEEP, instance=CLERK)
    sim.advance(20)
    kept = checkpoints(sim)
    assert [(each.name, each.reason) for each in kept] == [("mine", "asked"), (None, "scheduled")]
    assert sim.events("prune")
    assert [event.outcome for event in sim.events("drill")] == ["ok"]
    sim.advance(30)  # An agent that has not run gets no more checkpoints.
    assert (checkpoints(sim), sim.info(CLERK).state) == (kept, "asleep")

    sim.call(control.PIN, instance=CLERK, snapshot="mine", pinned=False)
    sim.advance(10)
    assert checkpoints(sim) == kept[1:]
    sim.call(control.RESTORE, instance=CLERK)
    assert sim.request(CLERK).memory == {"a fact"}


def test_an_instance_expires_only_once_it_is_unused(simulate):
    sim = simulate(spec(per_user={"max": 5, "expire_after": "60s"}))
    for _ in range(3):
        instance_id = sim.request(f"{CLERK}/ann").instance_id
        sim.advance(45)
    assert sim.events("erase") == []
    sim.advance(30)
    (erased,) = sim.events("erase")
    assert (erased.instance_id, "expire_after" in erased.detail) == (instance_id, True)
    assert sim.call(control.INSTANCES) == sim.host.hardware.machines == []


def test_users_get_their_own_instances_within_max_and_the_budget(simulate):
    sim = simulate(spec(per_user={"max": 3}, tenant={"budget": {"awake": 2, "instances": 4}}))
    first, second, third = users = [f"{CLERK}/{key}" for key in ("ann", "bob", "eve")]
    assert refusal(sim.info, first)[0] == "unknown"
    for user in users:
        assert sim.write(user, user).memory == {user}
    assert [sim.info(user).state for user in users] == ["asleep", "awake", "awake"]
    assert sim.events("sleep")[-1].detail.startswith("pressure")

    code, said = refusal(sim.request, f"{CLERK}/one-more")
    assert (code, "raise `per_user.max`" in said) == ("limited", True)
    assert "`budget.instances`" in refusal(sim.call, control.FORK, instance=third, count=2)[1]

    sim.machine(second).guest.holds = sim.machine(third).guest.holds = 1
    code, said = refusal(sim.request, first)
    assert (code, "`budget.awake`" in said, sim.info(first).problem) == ("limited", True, None)
    sim.machine(second).guest.holds = 0
    assert sim.request(first).memory == {first}
    assert [sim.info(user).state for user in users] == ["awake", "asleep", "awake"]


def test_a_quarantine_stops_an_agent_without_warning_and_keeps_the_evidence(simulate):
    sim = simulate(spec(hooks=HOOKS))
    sim.write(CLERK, "evidence")
    machine = sim.machine(CLERK)
    sim.call(control.QUARANTINE, instance=CLERK)
    assert not (machine.alive or "freeze" in machine.guest.calls)
    (kept,) = checkpoints(sim)
    assert (kept.reason, kept.pinned, kept.consistency) == ("quarantine", True, "crash")
    for call in (control.WAKE, control.FORK, control.ERASURE):
        assert refusal(sim.call, call, instance=CLERK)[0] == "quarantined"
    assert f"{CLERK}: quarantined" in sim.call(control.STATUS).warnings
    assert not sim.call(control.QUARANTINE, instance=CLERK, release=True).quarantined
    assert sim.request(CLERK).memory == {"evidence"}


def test_a_vm_that_dies_is_stopped_and_its_console_reaches_only_the_agents_log(sim):
    sim.write(CLERK, "a fact")
    sim.machine(CLERK).die("hunter2\nKernel panic")
    sim.advance(1)
    info = sim.info(CLERK)
    assert info.state == "stopped"
    assert "memory was lost (its VM ended: its guest's kernel panicked (see `" in info.notice
    assert "hunter2" not in f"{info} {sim.events()} {sim.alerts} {sim.journal}"
    assert "hunter2" in sim.call(control.LOGS, instance=CLERK).text
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk, reply.notice) == (set(), ["a fact"], info.notice)


def test_memory_from_another_cpu_is_refused_until_an_operator_gives_it_up(sim):
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    change_cpu(sim)
    with pytest.raises(Refused, match=r"this host has Another CPU.*on_incompatible"):
        sim.request(CLERK)
    sim.call(control.WAKE, instance=CLERK, cold=True)
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk) == (set(), ["a fact"])


def test_memory_from_another_cpu_is_given_up_if_the_spec_says_so(simulate):
    sim = simulate(spec(on_incompatible="cold_boot"))
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    change_cpu(sim)
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk, "Another CPU" in reply.notice) == (set(), ["a fact"], True)
    assert [each.reason for each in checkpoints(sim)] == ["restart"]


def test_a_checkpoint_from_another_cpu_is_drilled_and_restored_as_its_disk(sim):
    sim.write(CLERK, "first")
    saved = {"instance": CLERK, "snapshot": sim.call(control.CHECKPOINT, instance=CLERK).id}
    sim.write(CLERK, "second")
    sim.call(control.SLEEP, instance=CLERK)
    change_cpu(sim)
    drilled = sim.call(control.DRILL, **saved)
    assert drilled.coherent and "only the disk was tested" in drilled.detail
    assert "To restore its disk alone" in refusal(sim.call, control.RESTORE, **saved)[1]
    sim.call(control.RESTORE, **saved, allow_disk_only=True)
    reply = sim.request(CLERK)
    assert (reply.memory, reply.disk) == (set(), ["first"])


def test_a_guest_that_loads_and_does_not_answer_is_not_called_awake(simulate):
    sim = simulate(spec(suspend={"idle_after": "10m", "wake_timeout": "5s"}))
    sim.write(CLERK, "a fact")
    sim.call(control.SLEEP, instance=CLERK)
    sim.at("wake.resumed", lambda host: host.hardware.machines[0].hang(seconds=20))
    assert "did not answer in 5 s (`wake_timeout`)" in refusal(sim.request, CLERK)[1]
    info = sim.info(CLERK)
    assert (info.state, info.coherent) == ("waking", False)
    sim.advance(90)
    assert sim.info(CLERK).coherent
    assert sim.request(CLERK).memory == {"a fact"}
