import asyncio
from types import SimpleNamespace

import pytest

from fleetspec.contract.control import AuditEvent, AuditQuery, SnapshotInfo
from fleetspec.scheduler.state.agenda import NEVER, Agenda
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.rows import CheckpointRow, InstanceRow


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "state.db")


def row(number, agent="a", **fields):
    blank = {"tenant_key": "", "created": 0, "since": 0}
    return InstanceRow(
        id=f"id{number}", tenant="t", agent=agent, key=str(number), uid=number, **blank, **fields
    )


def checkpoint(number, template, prompts=()):
    names = {"id": f"c{number}", "name": None, "instance": "t/a/1", "reason": "asked"}
    sizes = {"created": number, "generation": 1, "stored_bytes": 0}
    info = SnapshotInfo(kind="checkpoint", consistency="crash", **names, **sizes)
    return CheckpointRow(
        instance_id="id1", info=info, template=template, artifacts=(), prompts=prompts
    )


def steps(database, work):
    """Return the work's result, and how many hundreds of instructions SQLite ran for it."""
    count = SimpleNamespace(steps=0)
    database._reader.set_progress_handler(lambda: setattr(count, "steps", count.steps + 1), 100)
    return work(), count.steps


def test_shared_files_are_found_without_reading_every_checkpoint(database):
    many = [checkpoint(number, "common") for number in range(2, 2000)]
    rows = (row(1, template="own"), row(2, template="drilled", scratch=True), row(3, template="x"))
    asyncio.run(database.save(*rows, *many, checkpoint(0, None, ("p",)), checkpoint(1, "rare")))
    asyncio.run(database.forget_instance("id3"))
    names, count = steps(database, database.shared_files)
    assert names == {"own", "drilled", "common", "rare", "p"}
    assert count < 10


@pytest.mark.parametrize("tenant", [None, "t"])
@pytest.mark.parametrize("name", ["t/a/1", "t/a/id1", "t/a"])
def test_an_instances_events_are_found_without_reading_the_others(database, name, tenant):
    async def record():
        for number in range(600):
            instance, instance_id = ("t/a/1", "id1") if number == 0 else ("t/a-b/1", "id2")
            about = {"tenant": "t", "instance": instance, "instance_id": instance_id}
            what = {"host": "h", "actor": "x", "action": "wake", "outcome": "ok", "detail": ""}
            await database.record(AuditEvent(at=number, seconds=0, **about, **what))

    asyncio.run(record())
    query = AuditQuery(instance=name, tenant=tenant, since=0)
    events, count = steps(database, lambda: database.events(query))
    assert [event.instance for event in events] == ["t/a/1"]
    assert count < 10


def test_an_agenda_visits_what_is_new_changed_or_due_and_retries_a_failure_last(database):
    async def visited(agenda, until, failing=None):
        seen = []

        async def job(row):
            seen.append(row.key)
            if row.key == failing:
                raise OSError
            return 50 if row.key == "2" else NEVER

        await asyncio.gather(agenda.visit(until, job), return_exceptions=True)
        return "".join(seen)

    async def scenario():
        await database.save(row(1), row(2), row(3), row(4, agent="b"))
        agenda = Agenda(database, ("t", "a"))
        assert await visited(agenda, 10, failing="1") == "1"
        assert await visited(agenda, 10) == "231"
        assert await visited(agenda, 10) == ""
        await database.save(checkpoint(1, None), row(3), row(4, agent="b"))
        await database.forget_instance("id3")
        assert await visited(agenda, 10) == "1"
        assert await visited(agenda, 50) == "2"

    asyncio.run(scenario())
