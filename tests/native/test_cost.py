"""`cost` over two schedulers whose records are planted. tests/vm has records of real VMs."""

import contextlib
import csv
import json
import sqlite3
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from fleetspec.cli import cost as command
from fleetspec.cli import display
from fleetspec.contract import control
from fleetspec.contract.metering import Tokens
from fleetspec.rollout import records
from fleetspec.scheduler.state.itemization import Owner
from fleetspec.scheduler.state.meter import Subject
from tests.support import browser, specs
from tests.support.command import fleetspec
from tests.support.stores import Minio

GIB = 2**30
# A second awake costs 1 for each vCPU, and a GiB stored for one costs 0.01.
WHOLE_HOST = Subject("", "", "", 0, 0)
PRICES = {"vcpu_hour": 3600, "memory_gib_hour": 0, "storage_gib_month": 26280}


@pytest.fixture
def site(sites):
    """For 1,000 s each host has an instance, awake for 100 s with a wake and a sleep of 2 s."""
    site = sites({"renamed_from": "scribe"}, prices=PRICES)
    began = site.began = round(time.time()) - 2000

    async def plant(meter, one):
        meter.began = began
        starts = [(f"UPDATE {table} SET began = ?", [began]) for table in ("meter", "itemized")]
        await meter._commit(starts)
        meter.keep(one._replace(instance="", instances=1, stored=GIB), began)
        meter.keep(one._replace(instance=""), began + 1000)
        meter.keep(WHOLE_HOST._replace(instances=1), began, "shared")
        spans = {"awake": (0, 100), "wake": (0, 2), "sleep": (98, 100)}
        spans |= {"working": (2, 30), "busy": (20, 40), "waiting": (40, 68)}
        for kind, (start, end) in spans.items():
            meter.add(kind, one, began + start, began + end)

    planted = {"alpha": ("sales", "scribe", "a", 2), "beta": ("gone", "=old", "b", 1)}
    for name, fields in planted.items():
        scheduler = site.schedulers[name]
        scheduler.do(plant(scheduler.host.metering.meter, Subject(*fields, GIB)))
    return site


def cost(site, *options, fails=False):
    until = display.moment(site.began + 1000)
    return site.command("cost", "--until", until, *options, fails=fails)


def test_each_tenant_and_agent_is_priced_under_todays_name(site):
    found = json.loads(cost(site, "--json").stdout)
    assert [(a["tenant"], a["agent"], a["cost"]) for a in found["agents"]] == [
        ("gone", "=old", 110),
        ("sales", "clerk", 210),
    ]
    assert [tenant["always_on_cost"] for tenant in found["tenants"]] == [1010, 2010]
    assert (found["awake_ratio"], found["wakes"], found["delay_seconds"]) == (10, 2, 4)
    assert (found["running_cost"], found["snapshot_cost"], found["storage_cost"]) == (288, 12, 20)
    # 38 s of work, and two pauses at the measured 4 s a cycle.
    assert found["strategies"]["foresight"]["awake_seconds"] == 2 * 46
    rows = list(csv.DictReader(cost(site, "--csv").stdout.splitlines()))
    assert [(row["agent"], row["cost"]) for row in rows[:2]] == [
        ("'=old", "110.0"),
        ("clerk", "210.0"),
    ]
    assert json.loads(cost(site, "--json", "--tenant", "sales").stdout)["cost"] == 210
    assert "did you mean `sales`" in str(cost(site, "--tenant", "sale", fails=True).exception)


def test_owning_is_weighed_once_every_host_has_a_price(site):
    full = 1000 * sum(host["capacity"]["vcpus"] for host in site.spec["hosts"].values())
    site.spec["hosts"]["alpha"]["price_month"] = 730 * 3600 * 3
    assert "owning beats renting if a host costs under 420,480.00 a month" in cost(site).stdout
    site.spec["prices"] = {**PRICES, "host_month": 730 * 3600}
    owning = json.loads(cost(site, "--json").stdout)["owning"]
    assert (owning["owning_cost"], owning["renting_cost"]) == pytest.approx((4000, 320))
    assert owning["utilisation"] == pytest.approx(300 / full)
    assert owning["break_even_utilisation"] == pytest.approx(3980 / full)


def test_the_exported_trace_is_one_that_simulate_reads(site, monkeypatch):
    exported = site.root / "t.csv"
    cost(site, "--tenant", "sales", "--trace", exported)
    assert exported.read_text().split() == [
        "agent,start_s,end_s,state,cycle_cost_s,wake_delay_s",
        "sales/clerk/a,0.000,38.000,working,4.000,2.000",
        "sales/clerk/a,38.000,66.000,waiting,4.000,2.000",
    ]
    found = json.loads(fleetspec("simulate", exported, "--json", cwd=site.root).stdout)
    assert (found["awake_seconds"], found["running_cost"]) == (47, 43)

    monkeypatch.setattr(command, "MOST_SPANS", 5)
    assert "No other strategy is replayed: 6 spans" in cost(site).stdout
    assert "shorter period" in str(cost(site, "--trace", exported, fails=True).exception)


def test_a_report_without_one_host_says_so_and_fails(site):
    site.spec["hosts"]["gamma"] = {**site.spec["hosts"]["beta"], "address": "gamma.example"}
    done = cost(site, fails=True)
    assert "Not whole: gamma did not answer" in done.stdout
    assert "clerk" in done.stdout
    done = cost(site, "--csv", fails=True)
    assert ("Not whole" in done.stdout, "Not whole" in done.stderr) == (False, True)


def plant(site, host, write):
    async def run():
        write(site.schedulers[host].host.metering.meter, site.began)

    site.schedulers[host].do(run())


def report(site, *options):
    return json.loads(cost(site, "--json", *options).stdout)


def test_without_one_rent_no_form_of_the_report_has_a_cost_or_a_verdict(site):
    site.spec["prices"] = {"vcpu_hour": 3600, "host_month": 100}
    found = report(site)
    assert found["missing_prices"] == ["memory_gib_hour", "storage_gib_month"]
    assert (found["cost"], found["owning"], found["overheads"]["bucket"]["cost"]) == (None,) * 3
    assert {row["cost"] for row in csv.DictReader(cost(site, "--csv").stdout.splitlines())} == {""}
    text = cost(site, "--html", site.root / "cost.html").stdout
    for shown in (text, (site.root / "cost.html").read_text()):
        assert "lacks `memory_gib_hour` and `storage_gib_month`" in shown
        assert not any(word in shown for word in ("COST", ">Cost", "renting"))


def test_always_on_pays_for_no_sleep_snapshot(site):
    level = Subject("sales", "scribe", "", 2, GIB, 0, GIB // 2)
    plant(site, "alpha", lambda meter, began: meter.keep(level, began + 100, "snapshots"))
    found = report(site, "--tenant", "sales")
    stored = {name: each["storage_cost"] for name, each in found["strategies"].items()}
    # The snapshot takes 4.5 of the 10. With foresight it is kept for 954 s instead of 900.
    assert (stored["recorded"], stored["always_on"]) == (10, 5.5)
    assert stored["foresight"] == pytest.approx(5.5 + 954 * 0.005)


def test_overheads_have_lines_of_their_own_and_are_in_the_totals(site):
    def write(meter, began):
        meter.keep(WHOLE_HOST._replace(instances=1, stored=2 * GIB), began + 500, "shared")
        meter.keep(WHOLE_HOST._replace(stored=3 * GIB), began, "bucket")
        meter.keep(WHOLE_HOST, began + 1000, "bucket")
        meter.add("drill", Subject("sales", "clerk", "d", 2, GIB), began, began + 7)
        meter.add("review", Subject("gone", "=old", "r", 1, GIB), began - 5, began + 4)

    for host in site.schedulers:
        plant(site, host, write)
    found = report(site)
    # Both hosts measured the one bucket.
    expected = {"shared_storage": 20, "bucket": 30, "drills": 28, "reviews": 8}
    assert {name: each["cost"] for name, each in found["overheads"].items()} == expected
    assert (found["cost"], found["always_on_cost"], found["awake_ratio"]) == (406, 3106, 10)
    assert (found["owning"]["renting_cost"], found["gaps"]) == (376, [])
    rows = list(csv.DictReader(cost(site, "--csv").stdout.splitlines()))
    assert [row["awake_seconds"] for row in rows[-2:]] == ["14.0", "8.0"]
    assert sum(float(row["cost"]) for row in rows) == 406
    assert "backup bucket" in cost(site).stdout
    assert report(site, "--tenant", "sales")["cost"] == 210 + 28


def test_a_host_measures_its_templates_and_its_instances_sleep_snapshots(sites):
    site = sites()
    scheduler, host = site.schedulers["alpha"], site.schedulers["alpha"].host
    (host.storage.templates / "memory").write_bytes(b"x" * 2**20)
    site.start(stored_bytes=400, sleep_bytes=100)
    scheduler.do(host.metering.measure_shared())
    site.call("alpha", control.USE, since=0)
    use = site.call("alpha", control.USE, since=0)
    (agent,) = use.agents
    assert agent.snapshot_byte_seconds / agent.byte_seconds == pytest.approx(0.25)
    assert use.shared_byte_seconds / (use.until - use.measured_since) >= 0.99 * 2**20


def test_a_round_of_backup_measures_the_bucket(sites):
    with Minio() as minio:
        keys = {"access_key": {"env": "ID"}, "secret_key": {"env": "KEY"}}
        site = sites(backup={"url": "s3://vault/fleet", "endpoint": minio.url, **keys})
        site.start()
        site.back_up()
        (level,) = site.call("alpha", control.USE, since=0).bucket
        assert level.stored == sum(map(len, minio.objects().values())) > 0


def carry_records(site):
    hosts = specs.load(site.spec).hosts
    targets = [
        SimpleNamespace(name=name, host=host, scheduler=lambda name=name: site.connect(name))
        for name, host in hosts.items()
    ]
    return records.carry(targets)


def test_a_drained_hosts_records_count_once_before_and_after_it_is_retired(site):
    site.start()
    site.apply(alpha="draining")
    before = report(site)
    for _ in range(2):
        assert carry_records(site) == {}
        assert report(site) == before
    del site.spec["hosts"]["alpha"]
    after = report(site)
    assert (after["retired"], after["gaps"], after["owning"]) == (["alpha"], [], None)
    assert (after["agents"], after["strategies"]) == (before["agents"], before["strategies"])
    assert "The drained host alpha is counted until" in cost(site).stdout


def test_copies_are_passed_on_when_their_keeper_is_drained(site):
    site.spec["hosts"]["alpha"]["state"] = "draining"
    carry_records(site)
    site.spec["hosts"]["alpha"]["state"], site.spec["hosts"]["beta"]["state"] = "active", "draining"
    assert carry_records(site) == {}
    copies = site.call("alpha", control.USE, since=0).copies
    assert [copy.host for copy in copies] == ["alpha", "beta"]
    assert report(site)["cost"] == 320


def test_a_copy_that_fails_names_the_host(site):
    site.spec["hosts"]["gamma"] = {**specs.host("gamma"), "state": "draining"}
    assert "apply again before you remove it" in carry_records(site)["gamma"]


def test_a_host_that_left_without_its_records_is_reported(site):
    site.start()
    site.apply(alpha="draining")
    del site.spec["hosts"]["alpha"]
    assert "Not whole: 1 instance came from a host whose records are missing" in cost(site).stdout


def plant_users(meter, began):
    ann = Owner("sales", "scribe", "a")
    meter.users.note_fork("copy", "a")
    for owner in (ann, ann._replace(instance="copy")):
        meter.users.begin_level(owner, GIB // 2, began)
        meter.users.end_level(owner.instance, began + 1000)
    with mock.patch.object(time, "time", lambda: began + 50):
        meter.users.add(ann, "written", 2 * GIB)
        meter.users.add(ann, "read", GIB)
        for model in ("large-2", "other"):
            meter.users.add_tokens(ann._replace(instance="copy"), model, Tokens(input=4, output=1))


def test_users_have_every_kind_of_cost_and_add_up_to_their_agents(site):
    models = {"l*": {"input": 0, "output": 0}, "large-*": {"input": 10**6, "output": 3 * 10**6}}
    more = {"snapshot_write_gib": 5, "snapshot_read_gib": 3, "models": models, "currency": "EUR"}
    site.spec["prices"] = {**PRICES, **more}
    plant(site, "alpha", plant_users)
    found = report(site, "--by", "user", "--tenant", "sales")
    (user,), (agent,) = found["users"], found["agents"]
    costs = ("running_cost", "snapshot_cost", "storage_cost", "token_cost", "cost", "tokens")
    assert (
        [user[key] for key in costs] == [agent[key] for key in costs] == [192, 21, 10, 7, 230, 10]
    )
    assert (user["agent"], user["id"], user["user"]) == ("clerk", "a", None)
    assert (found["currency"], found["unpriced_models"]) == ("EUR", ["other"])
    assert found["always_on_cost"] == 2010 + 7
    text = cost(site, "--by", "user").stdout
    assert all(words in text for words in ("(gone) a", "in EUR", "for the tokens of other"))
    rows = csv.DictReader(cost(site, "--by", "user", "--csv").stdout.splitlines())
    assert [(row["agent"], row["cost"]) for row in rows] == [("clerk", "230.0"), ("'=old", "100.0")]


def test_a_users_costs_outlive_the_host_that_recorded_them(site):
    plant(site, "alpha", plant_users)
    before = report(site, "--by", "user")["users"]
    site.spec["hosts"]["alpha"]["state"] = "draining"
    carry_records(site)
    assert report(site, "--by", "user")["users"] == before
    del site.spec["hosts"]["alpha"]
    assert report(site, "--by", "user")["users"] == before


def test_a_copy_from_before_users_were_told_apart_still_counts_their_time(site):
    site.spec["hosts"]["alpha"]["state"] = "draining"
    carry_records(site)
    del site.spec["hosts"]["alpha"]
    (path,) = site.schedulers["beta"].host.storage.root.glob("meters/*.db")
    with contextlib.closing(sqlite3.connect(path)) as copy:
        for table in ("itemized", "families", "levels", "amounts"):
            copy.execute(f"DROP TABLE {table}")
    found = report(site, "--by", "user")
    assert [user["cost"] for user in found["users"]] == [200, 100]
    assert "on alpha recorded no tokens" in found["gaps"][0]


def test_the_schema_stays_one_that_the_previous_scheduler_opens(site):
    report(site)
    with contextlib.closing(sqlite3.connect(site.schedulers["alpha"].host.storage.meter)) as meter:
        assert meter.execute("PRAGMA user_version").fetchone() == (1,)


def test_both_pages_plot_in_a_browser_and_load_nothing(site):
    hostile = "<img src=x onerror=alert(1)>"
    (site.root / "t.csv").write_text(
        f"agent,start_s,end_s,state\n{hostile},0,18,working\n{hostile},190,200,working\n"
    )
    cost(site, "--html", site.root / "cost.html")
    fleetspec("simulate", "t.csv", "--tune", "--html", "simulate.html", cwd=site.root)
    pages = {"cost": ("sales/clerk", 4, 0.9), "simulate": (hostile, 5, 0.7)}
    with browser.page() as page:
        loaded = []
        page.on("request", lambda request: loaded.append(request.url))
        for name, (agent, marks, asleep) in pages.items():
            page.goto((site.root / f"{name}.html").as_uri())
            assert page.locator("img, script").count() == 0
            assert page.locator(".plot .mark").count() == marks
            never, eager = (
                page.locator(f".plot .{each}").bounding_box()
                for each in ("always_on", "every_call")
            )
            assert never["x"] < eager["x"] and never["y"] < eager["y"]
            row = page.get_by_role("row").filter(has_text=agent)
            part, bar = (row.locator(each).bounding_box()["width"] for each in (".asleep", ".bar"))
            assert part / bar == pytest.approx(asleep, abs=0.01)
    assert len(loaded) == len(pages)
