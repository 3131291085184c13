"""`cost` over two schedulers whose records are planted. tests/vm has records of real VMs."""

import csv
import json
import time

import pytest

from fleetspec.cli import cost as command
from fleetspec.cli import printing
from fleetspec.scheduler.state.meter import Subject
from tests.support import browser
from tests.support.command import fleetspec

GIB = 2**30
# A second awake costs 1 for each vCPU, and a GiB stored for one costs 0.01.
PRICES = {"vcpu_hour": 3600, "storage_gib_month": 26280}


@pytest.fixture
def site(sites):
    """For 1,000 s each host has an instance, awake for 100 s with a wake and a sleep of 2 s."""
    site = sites({"renamed_from": "scribe"}, prices=PRICES)
    began = site.began = round(time.time()) - 2000

    async def plant(meter, one):
        meter._began = began
        meter.keep(one._replace(instance="", instances=1, stored=GIB), began)
        meter.keep(one._replace(instance=""), began + 1000)
        spans = {"awake": (0, 100), "wake": (0, 2), "sleep": (98, 100)}
        spans |= {"working": (2, 30), "busy": (20, 40), "waiting": (40, 68)}
        for kind, (start, end) in spans.items():
            meter.add(kind, one, began + start, began + end)

    planted = {"alpha": ("sales", "scribe", "a", 2), "beta": ("gone", "=old", "b", 1)}
    for name, fields in planted.items():
        scheduler = site.schedulers[name]
        scheduler.do(plant(scheduler.host.meter, Subject(*fields, GIB)))
    return site


def cost(site, *options, fails=False):
    until = printing.moment(site.began + 1000)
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
    assert [(row["agent"], row["cost"]) for row in rows] == [("'=old", "110.0"), ("clerk", "210.0")]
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
        "agent,start_s,end_s,state",
        "sales/clerk/a,0.000,38.000,working",
        "sales/clerk/a,38.000,66.000,waiting",
    ]
    found = json.loads(fleetspec("simulate", exported, "--json", cwd=site.root).stdout)
    assert (found["awake_seconds"], found["running_cost"]) == (45, 43)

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
