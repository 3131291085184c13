"""Users' keys, budgets, turns and schedules, without a host."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.contract import users
from fleetspec.contract.control import AuditEvent, AuditQuery, Usage
from fleetspec.contract.host import Budget, SuspendPolicy
from fleetspec.guest import image
from fleetspec.policy import budgets, cron, idle
from fleetspec.scheduler.lifecycle.slots import FairSemaphore
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import InstanceRow

NAP, NEVER = SuspendPolicy(idle_after=600), SuspendPolicy(idle_after=None)


def row(number, key, **fields):
    fixed = {"tenant": "t", "agent": "a", "tenant_key": "k", "created": 1, "since": 1}
    return InstanceRow(id=f"{number:016}", key=key, uid=number, **(fixed | fields))


def test_shards_never_change():
    assert [users.shard_of(key) for key in ("a", "abc", "é")] == [0xCA % 64, 0xBA % 64, 0x4A % 64]


@pytest.mark.parametrize("key", ["", "é" * 129, "a\0", "\udc80"])
def test_what_is_no_key_is_told_so(key):
    assert users.why_not_a_key(key)


@settings(max_examples=25)
@given(st.sets(st.text("aA/%_'é\u0301 \n", min_size=1, max_size=3), max_size=12))
def test_keys_never_collide_in_the_database_or_the_audit_trail(tmp_path_factory, keys):
    async def scenario():
        database = Database(tmp_path_factory.mktemp("keys") / "state.db")
        rows = [row(number, key) for number, key in enumerate(keys)]
        await database.save(*rows)
        for each in rows:
            said = {"at": 1, "host": "h", "actor": "x", "action": "wake", "outcome": "ok"}
            await database.record(AuditEvent(tenant="t", instance=each.name, **said))
        for each in rows:
            assert database.named("t", "a", each.key) == each
            assert [e.instance for e in database.events(AuditQuery(instance=each.name))] == [
                each.name
            ]
        assert len(database.events(AuditQuery(instance="t/a"))) == len(rows)

    asyncio.run(scenario())


changes = st.tuples(
    st.integers(0, 5),
    st.sampled_from(["new", "awake", "asleep", "erased"]),
    st.integers(0, 9),
    st.booleans(),
)


@settings(max_examples=25)
@given(st.lists(changes, max_size=15))
def test_the_counts_agrees_with_the_rows_after_any_changes(tmp_path_factory, history):
    async def scenario():
        path = tmp_path_factory.mktemp("counts") / "state.db"
        database = Database(path)
        for number, state, size, scratch in history:
            fields = {"tenant": "tu"[number % 2], "stored_bytes": size, "scratch": scratch}
            changed = row(number, str(number), state=state, used=size + 1, **fields)
            await (
                database.forget_instance(changed.id)
                if state == "erased"
                else database.save(changed)
            )
        kept = [each for each in database.instances() if not each.scratch]
        ours = [each for each in kept if each.tenant == "t"]
        for counts in (database.counts, Database(path).counts):
            running = (r for r in database.instances() if r.scratch or r.state == "awake")
            assert counts.may_run == {each.id for each in running}
            assert +counts.states["t"] == Counter(each.state for each in ours)
            every = Counter((each.tenant, each.tenant_key) for each in database.instances())
            assert +counts.by_key == every
            assert counts.instances["t"] == counts.originals["t", "a"] == len(ours)
            assert counts.stored_bytes["t"] == sum(each.stored_bytes for each in ours)
            assert {*database.unused_since("t", "a", 5)} == {r.id for r in ours if r.used < 5}

    asyncio.run(scenario())


def test_every_row_is_read_once_across_pages(tmp_path):
    database = Database(tmp_path / "state.db")
    rows = [row(number, f"{999 - number}") for number in range(450)]
    asyncio.run(database.save(*rows))
    assert list(database.instances()) == list(database.instances_of("t", "a")) == rows[::-1]


def test_each_limit_is_named_when_it_is_reached():
    used = Usage(instances=3, awake=2, memory=200, storage=50)
    waking = [Budget(), Budget(awake=3, memory=300), Budget(awake=2), Budget(memory=299)]
    assert [budgets.limit_on_waking(b, used, 100) for b in waking] == [
        None,
        None,
        "awake",
        "memory",
    ]
    growing = [(Budget(instances=5), 2), (Budget(instances=4), 2), (Budget(instances=1), 0)]
    assert [budgets.limit_on_growing(b, used, n) for b, n in growing] == [None, "instances", None]
    assert budgets.limit_on_growing(Budget(storage=50), used, 0) == "storage"
    assert [budgets.is_over(Budget(awake=n), used) for n in (0, 2)] == [True, False]


def test_the_longest_idle_give_way_first_and_the_busy_never():
    awake = [
        budgets.Awake("recent", NAP, 0, 5),
        budgets.Awake("always on", NEVER, 0, 900),
        budgets.Awake("oldest", NAP, 0, 500),
        budgets.Awake("answering", NAP, 1, 800),
        budgets.Awake("just answered", NAP, 0, 0.2),
    ]
    assert budgets.sleep_order(awake) == ["oldest", "recent"]


@given(st.floats(1, 3600), st.floats(0, 4000))
def test_looking_seldom_never_makes_a_sleep_late(idle_after, idle_for):
    policy = SuspendPolicy(idle_after=idle_after)
    latest = max(idle_after, idle_for) + idle.sampling_interval(policy)
    assert idle_for + idle.next_look(policy, idle_for) <= latest + 1e-6


def test_a_tenant_whose_wakes_hang_delays_no_other():
    async def scenario():
        turns, hang = FairSemaphore(3), asyncio.Event()

        async def wake(tenant):
            async with turns.take(tenant):
                if tenant == "heavy":
                    await hang.wait()

        herd = [asyncio.create_task(wake("heavy")) for _ in range(500)]
        await asyncio.sleep(0)
        await asyncio.gather(*(wake("light") for _ in range(5)))
        assert not any(task.done() for task in herd)
        for task in herd[::2]:
            task.cancel()
        hang.set()
        await asyncio.gather(*herd[1::2])
        assert turns.unused.is_set() and turns.none_waiting.is_set()

    asyncio.run(asyncio.wait_for(scenario(), 30))


@given(st.lists(st.sampled_from("abcd"), max_size=40), st.integers(2, 5))
def test_turns_serve_everyone_in_their_own_order_within_the_bound(tenants, slots):
    async def scenario():
        turns, running, served = FairSemaphore(slots), [], []

        async def work(number, tenant):
            async with turns.take(tenant):
                running.append(tenant)
                served.append((tenant, number))
                assert len(running) <= slots and running.count(tenant) < slots
                await asyncio.sleep(0)
                running.remove(tenant)

        await asyncio.gather(*(work(*each) for each in enumerate(tenants)))
        return served

    served = asyncio.run(scenario())
    assert sorted(served, key=lambda each: each[0]) == sorted(zip(tenants, range(40), strict=False))


@pytest.mark.parametrize(
    ("lines", "due"),
    [
        (("0 6 * * 1-5",), "2026-12-25T06:00"),
        (("0 6 * * 0", "30 11 24 * *"), "2026-12-24T11:30"),
        (("*/15 8-18 * * *",), "2026-12-26T12:00"),
        (("0 0 * * 7",), "2026-12-20T00:00"),
        (("0 0 31 2 *",), None),
    ],
)
def test_a_schedule_says_when_it_was_last_due(lines, due):
    saturday_noon = datetime(2026, 12, 26, 12, tzinfo=UTC).timestamp()
    expected = due and datetime.fromisoformat(f"{due}Z").timestamp()
    assert cron.last_due(lines, saturday_noon) == expected


@pytest.mark.parametrize(
    ("written", "user"),
    [
        ("", image.User(0, 0, (), "/root")),
        ("app", image.User(7, 8, (9,), "/srv")),
        ("7:staff", image.User(7, 9, (), "/srv")),
        ("65532", image.User(65532, 0, (), "/")),
        ("65532:65533", image.User(65532, 65533, (), "/")),
    ],
)
def test_an_images_user_is_read_as_container_runtimes_read_it(tmp_path, written, user):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("# users\napp:x:7:8::/srv:/bin/sh\n")
    (tmp_path / "etc/group").write_text("empty:x:3:\nstaff:x:9:other,app\n")
    settings = {"command": ["own"], "env": {"A": "1", "B": "1"}, "workdir": "/w", "user": written}
    (tmp_path / ".fleetspec-image.json").write_text(json.dumps(settings))
    program = image.program({"command": [], "env": {"B": "2"}, "workdir": ""}, tmp_path)
    assert program == image.Program(["own"], {"A": "1", "B": "2"}, "/w", user, is_container=True)
