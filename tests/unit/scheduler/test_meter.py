"""The host's records of cost."""

import asyncio
import time

import pytest

from fleetspec.contract.metering import ActivityQuery, Period
from fleetspec.scheduler.state import itemization, meter_queries
from fleetspec.scheduler.state import meter as meters
from fleetspec.scheduler.state.meter import Meter, Subject
from fleetspec.scheduler.system.errors import OperationError

ONE = Subject("shop", "clerk", "1" * 16, 2, 2**30)
DAY = 86400


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        start = float(round(time.time() + 1000))
        now = start

        def time(self):
            return self.now

    clock = Clock()
    for module in (meters, meter_queries, itemization):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def meter(tmp_path, clock):
    return Meter.open(tmp_path / "meter.db")


def level(instances, stored):
    return ONE._replace(instance="", instances=instances, stored=stored)


def use(meter, since=0, until=None):
    asyncio.run(meter.write())
    return asyncio.run(meter.use(Period(since=since, until=until)))


def activity(meter):
    asyncio.run(meter.write())
    page = asyncio.run(meter.activity(ActivityQuery(since=0)))
    return sorted((span.start, span.end, span.state) for span in page.spans)


def test_totals_are_cut_to_the_period(meter, clock):
    t = clock.start
    meter.keep(level(1, 100), t)
    meter.keep(level(3, 500), t + 60)
    meter.add("awake", ONE, t, t + 30)
    meter.add("sleep", ONE, t + 28, t + 30)
    meter.add("wake", ONE, t + 70, t + 73)
    meter.begin("awake", ONE, t + 70)
    clock.now += 100
    (whole,) = use(meter).agents
    assert (whole.present, whole.awake, whole.byte_seconds) == (180, 60, 26_000)
    assert (whole.wakes, whole.delay, whole.sleeps, whole.sleeping) == (1, 3, 1, 2)
    before, after = use(meter, until=t + 71).agents[0], use(meter, since=t + 71).agents[0]
    for field in ("present", "awake", "wakes", "delay", "byte_seconds"):
        assert getattr(before, field) + getattr(after, field) == getattr(whole, field)


def test_storage_counts_while_the_scheduler_is_down(meter, clock, tmp_path):
    meter.keep(level(2, 10), clock.start)
    meter.begin("awake", ONE, clock.start)
    clock.now += 20
    use(meter)
    clock.now += 80
    later = Meter.open(tmp_path / "meter.db")
    assert later.counted_until == clock.start + 20
    later.keep(level(2, 10), clock.now)
    later.keep(level(0, 0), clock.now + 5)
    clock.now += 900
    (found,) = use(later).agents
    assert (found.present, found.awake, found.byte_seconds) == (210, 20, 1050)


def test_a_stream_of_tokens_is_one_span(meter, clock):
    t = clock.start
    for at in (t + n / 8 for n in range(80)):
        meter.begin("working", ONE, at)
        meter.end("working", ONE.instance, at + 1 / 16)
        meter.begin("waiting", ONE, at + 1 / 16)
        meter.end("waiting", ONE.instance, at + 1 / 8)
    meter.begin("waiting", ONE, t + 10)
    clock.now += 30
    assert activity(meter) == [(t, t + 10 - 1 / 16, "working"), (t + 10, t + 30, "waiting")]


def test_activity_comes_in_pages_and_is_dropped_before_costs(meter, clock):
    for n in range(20_001):
        meter.add("busy", ONE, clock.start + n, clock.start + n + 0.5)
    meter.add("awake", ONE, clock.start, clock.start + 9)
    clock.now += DAY
    assert (use(meter).activity_spans, use(meter).activity_is_whole) == (20_001, True)
    first = asyncio.run(meter.activity(ActivityQuery(since=0)))
    second = asyncio.run(meter.activity(ActivityQuery(since=0, after=first.next)))
    assert (len({s.start for s in first.spans + second.spans}), second.next) == (20_001, None)
    clock.now += 40 * DAY
    asyncio.run(meter.forget_old())
    left = use(meter)
    assert (left.activity_spans, left.activity_is_whole, left.agents[0].awake) == (0, False, 9)


def test_what_a_full_disk_refused_is_written_later(meter, clock, monkeypatch):
    async def refuse(*_):
        raise OperationError("failed", "database or disk is full")

    meter.add("awake", ONE, clock.start, clock.start + 5)
    clock.now += 10
    with monkeypatch.context() as patch:
        patch.setattr(meter, "_commit", refuse)
        assert use(meter).agents == ()
    assert use(meter).agents[0].awake == 5


def test_a_damaged_file_is_set_aside(tmp_path):
    (tmp_path / "meter.db").write_bytes(b"not a database" * 100)
    assert use(Meter.open(tmp_path / "meter.db")).agents == ()
    assert (tmp_path / "meter.db.damaged").read_bytes() == b"not a database" * 100
