"""A user's key reaches no journal and no webhook, and leaves a host with the user's instance."""

import asyncio
import contextlib
import json
import logging
import sqlite3
from urllib.parse import quote

import msgspec
import pytest

from fleetspec.contract import control
from fleetspec.contract.actions import Action
from fleetspec.scheduler.actions import announcements, book
from fleetspec.scheduler.system import logs
from fleetspec.scheduler.telemetry import anonymization, audit
from tests.native.bare_scheduler import Scheduler
from tests.native.hosts import CLERK
from tests.support import released
from tests.support.services import Service

KEY = "ann@example.com"
ANN, BOB = f"{CLERK}/{KEY}", f"{CLERK}/bob@example.com"


@pytest.fixture
def site(sites):
    return sites({"per_user": {"max": 9}})


def run(scheduler, work):
    """Calls `work(host)` on the scheduler's thread, and waits for the events that it records."""

    async def call():
        result = work(scheduler.host)
        await asyncio.sleep(0)
        await scheduler.host.database.settled()
        return result

    return scheduler.do(call())


def call_service(site, name):
    async def note(host, instance):
        path = f"/users/{quote(name, safe='')}/planted-path"
        book.note_call(host, instance, "low", f"crm GET {path}: {name} timed out", failed=True)

    site.schedulers["alpha"].on(name, note)
    run(site.schedulers["alpha"], lambda _: None)


def stored_bytes(storage):
    return b"".join(path.read_bytes() for path in storage.rglob("*") if path.is_file())


def test_erasure_leaves_the_id_in_the_trail_and_the_key_in_no_file(site, caplog):
    caplog.set_level(logging.INFO)
    ann = site.start(ANN)
    site.start(fork := f"{CLERK}/fork-0123abcd", forked_from=ann)
    site.start(BOB)
    for name in (ANN, BOB, fork) * 30:
        call_service(site, name)
    assert len(site.call("alpha", control.AUDIT, instance=ANN, action="call")) == 30
    assert KEY.encode() in stored_bytes(site.root / "alpha-storage")

    assert site.call("alpha", control.ERASURE, instance=ANN).unreached == ()
    run(site.schedulers["alpha"], lambda _: None)
    alias = f"{CLERK}/{ann}"
    assert site.call("alpha", control.AUDIT, instance=ANN) == []
    *calls, erasure = site.call("alpha", control.AUDIT, instance=alias)
    assert {(e.instance, e.detail) for e in calls} == {(alias, f"crm GET: {alias} timed out")}
    assert (len(calls), erasure.instance, erasure.action) == (30, alias, "erase")
    for name, has_path in ((BOB, True), (fork, False)):
        events = site.call("alpha", control.AUDIT, instance=name, action="call")
        assert {"planted-path" in event.detail for event in events} == {has_path}
    assert b"ann@" not in stored_bytes(site.root / "alpha-storage")
    logged = json.dumps([vars(record) for record in caplog.records], default=str)
    assert alias in logged and "example.com" not in logged and "planted-path" not in logged


def test_erasure_reports_a_log_that_another_reader_holds(site):
    site.start(ANN)
    database = site.schedulers["alpha"].host.database
    database._thread.submit(database._writer.execute, "PRAGMA busy_timeout = 0").result()
    with contextlib.closing(sqlite3.connect(site.root / "alpha-storage/state.db")) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM instances;")
        (left,) = site.call("alpha", control.ERASURE, instance=ANN).unreached
    assert "state.db-wal" in left


def test_a_host_forgets_the_key_of_a_user_who_leaves_and_a_search_still_finds_the_events(site):
    ann = site.start(ANN)
    site.write("one", ANN)
    call_service(site, ANN)
    site.apply(alpha="draining")
    for database in (site.root / "alpha-storage").glob("*.db*"):
        assert KEY.encode() not in database.read_bytes()
    found = json.loads(site.command("audit", "--instance", ANN, "--json").stdout)
    seen = {(event["host"], event["action"], event["instance"]) for event in found}
    assert seen >= {("alpha", "call", f"{CLERK}/{ann}"), ("beta", "arrive", ANN)}


@pytest.mark.parametrize("kind", ["fork", "drill", "survey", "tryout"])
def test_a_message_about_a_copy_that_is_gone_stays_whole(site, kind):
    text = f"{CLERK}/{kind}-0123abcd did not start"
    assert run(site.schedulers["alpha"], lambda host: host.audit.pseudonyms.conceal(text)) == text


def test_a_user_who_never_got_an_instance_is_not_recorded_by_key(site):
    def refuse(host):
        row = host.registry.create("sales", "clerk", KEY).row
        host.audit.record(row, "start", audit.Entry(f"no room for {ANN}", "failed"))
        return f"{CLERK}/{row.id}"

    alias = run(site.schedulers["alpha"], refuse)
    (event,) = site.call("alpha", control.AUDIT, action="start")
    assert (event.instance, event.detail) == (alias, f"no room for {alias}")


@pytest.mark.parametrize("key", [KEY, "Ann Smith", "a/../b\n'c'", "7", "zo\u00eb.", "x" * 256])
def test_every_log_message_and_trace_names_a_user_by_id(site, capfd, key):
    name = f"{CLERK}/{key}"
    alias, logger = f"{CLERK}/{site.start(name)}", logging.Logger("test")
    site.start(f"{CLERK}/{key[:-1]}!")
    logger.addHandler(handler := logs.JournalHandler(None))

    def say(host):
        handler.conceal = host.audit.pseudonyms.conceal
        logger.error("%s: see `logs %s`", name, name, exc_info=ValueError(f"{name} failed"))
        logger.error("%s/Eve Jones is unknown", CLERK)
        logger.error("the shard %s/07 and the approver sales/finance/lead", CLERK)

    run(site.schedulers["alpha"], say)
    assert capfd.readouterr().err.splitlines() == [
        f"<3>{alias}: see `logs {alias}`",
        f"  ValueError: {alias} failed",
        f"<3>{CLERK}/(user)",
        f"<3>the shard {CLERK}/07 and the approver sales/finance/lead",
    ]


def test_alerts_and_approval_notices_name_a_user_by_id(sites):
    with Service() as service:
        hook = {"alerts": {"webhook": {"env": "HOOK"}}, "secrets": {"HOOK": f"{service.url}/hook"}}
        site = sites({"per_user": {"max": 9}}, **hook)
        ann, alpha = site.start(ANN), site.schedulers["alpha"]
        detail = f"crm POST /users/{quote(KEY)}; see `fleetspec agent logs {ANN}`"
        alpha.do(alpha.host.alerts.send(alpha.host.release, "unknown outcome", ANN, detail))
        ids = dict.fromkeys(("id", "call", "family", "digest", "fingerprint"), "1")
        about = {"instance": ANN, "instance_id": ann, "tenant": "sales", "approvers": "finance"}
        call = {"what": f"crm POST /users/{KEY}", "tier": "critical", "state": "pending"}
        action = Action(**ids, **about, **call, created=0)

        async def announce():
            await alpha.host.release.alert_webhook.post(announcements.message(alpha.host, action))

        alpha.do(announce())
        body, notice = service.bodies("/hook")
    assert body["instance"] == notice["instance"] == f"{CLERK}/{ann}"
    assert notice["what"] == f"crm POST /users/{ann}"
    assert "example.com" not in json.dumps([body, notice])
    assert body["detail"] == f"crm POST /users/{ann}; see `fleetspec agent logs {CLERK}/{ann}`"


def test_agent_logs_takes_the_name_in_an_alert_and_prefers_a_key_to_an_id(site):
    def log_as(name, text):
        async def append(_, instance):
            instance.log.append(text)

        instance_id = site.start(name)
        site.schedulers["alpha"].on(name, append)
        return instance_id

    ann = log_as(ANN, "from ann")
    assert site.command("agent", "logs", f"{CLERK}/{ann}").stdout.endswith("Z from ann")
    site.command("agent", "logs", f"sales/other/{ann}", fails=True)
    site.command("agent", "logs", f"{CLERK}/{'0' * 16}", fails=True)
    log_as(f"{CLERK}/{ann}", "from a user whose key is that id")
    assert "whose key" in site.command("agent", "logs", f"{CLERK}/{ann}").stdout


def test_numbered_instances_keep_their_names(sites):
    site = sites({"count": 2})
    site.start(name := f"{CLERK}/1")
    call_service(site, name)
    site.call("alpha", control.ERASURE, instance=name)
    (event,) = site.call("alpha", control.AUDIT, instance=name, action="call")
    assert event.instance == name and f"planted-path: {name} timed out" in event.detail


def test_an_upgrade_rewrites_the_rows_of_users_who_were_erased_before_it(tmp_path):
    directory = released.unpack(tmp_path / "released")
    storage = directory / "storage"
    with contextlib.closing(sqlite3.connect(storage / "state.db")) as database:
        rows = database.execute("SELECT row FROM audit ORDER BY at")
        before = [msgspec.json.decode(row, type=control.AuditEvent) for (row,) in rows]
    with contextlib.closing(Scheduler(directory / "release")) as scheduler:
        manager = scheduler.host
        assert scheduler.do(anonymization.purge(manager.audit, manager.ledger)) == []
        after = scheduler.call(control.AUDIT)
        ann = scheduler.call(control.INSTANCE, instance=released.ANN).id
        assert not any(b"eve@" in path.read_bytes() for path in storage.glob("*.db*"))
    assert [(e.at, e.action) for e in after] == [(e.at, e.action) for e in before]
    became = {
        (old.instance, new.instance, new.instance_id)
        for old, new in zip(before, after, strict=True)
    }
    ((_, alias, eve),) = (each for each in became if each[0] == released.EVE)
    assert alias == f"{CLERK}/{eve}" and (released.ANN, released.ANN, ann) in became
    # The scheduler that a rollback brings back accepts only this version.
    with contextlib.closing(sqlite3.connect(storage / "state.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
