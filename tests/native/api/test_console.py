"""The console in Chromium, against the real API of two hosts. test_approvals.py has approvals."""

import contextlib
import sqlite3
import time

import msgspec
import pytest
from aiohttp import web
from playwright.sync_api import expect

from fleetspec.contract import control, layout
from fleetspec.contract.host import Applied, Commit
from fleetspec.scheduler.state import meter_copies
from tests.support import browser, shop
from tests.support.live_fleet import token

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def fleet(start, service):
    return start(shop.with_model(service))


@pytest.fixture
def page():
    with browser.page() as own:
        yield own
        assert own.locator("img").count() == 0


def visit(page, fleet, view, by="ADMIN"):
    browser.sign_in(page, f"{fleet.host.url}/console#/{view}", token(by))


def create(fleet, key, **fields):
    return fleet.ok("POST", "/instances", {"agent": "notes", "key": key, **fields})["id"]


def region(page, name):
    return page.get_by_role("region", name=name)


def test_the_fleet_shows_trouble_first_and_a_silent_host_as_missing(fleet, page):
    applied = Applied(commit=Commit(id="3f2a9c41d07e" * 3, time=1), actor="ops@laptop", at=1.8e9)
    for host in fleet.hosts.values():
        (host.current / layout.APPLIED_FILE).write_bytes(msgspec.json.encode(applied))
        shop.create(fleet, host.name)
    visit(page, fleet, "fleet", by="VIEWER")
    expect(region(page, "Hosts").get_by_text("3f2a9c41d07e")).to_have_count(2)
    expect(region(page, "Tenants")).to_contain_text("2 of 40")
    broken = create(fleet, HOSTILE)
    fleet.owner(broken).call(control.QUARANTINE, instance=f"sales/notes/{HOSTILE}")
    expect(page.locator("section").first).to_contain_text(f"{HOSTILE}: quarantined")
    browser.check_widths(page, "fleet")

    fleet.hosts["beta"].stop_worker()
    fleet.hosts["beta"].close_ports()
    expect(region(page, "Needs attention").locator("li").first).to_contain_text("missingbeta")
    expect(page.get_by_role("row", name="beta")).to_contain_text("unknown")
    expect(page.locator(".tile", has_text="Awake")).to_contain_text("≥ 1")
    browser.check_widths(page, "fleet-missing")
    for view in ("Instances", "Approvals", "Cost"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.get_by_text("beta is missing")).to_be_visible()
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("link", name="Fleet").click()
    expect(page.locator(".tile", has_text="Awake")).to_contain_text("unknown")


def test_an_instance_is_found_by_keyboard_and_its_timeline_and_log_are_live(fleet, page):
    fleet.document["tenants"]["sales"]["agents"]["clerk"]["count"] = 60
    del fleet.document["tenants"]["sales"]["budget"]
    fleet.apply(fleet.document)
    made = create(fleet, HOSTILE, labels={"plan": "<img src=y>"})
    for step in ("checkpoints", "sleep", "wake"):
        fleet.ok("POST", f"/instances/{made}/{step}")
    visit(page, fleet, "instances", by="VIEWER")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(rows).to_have_count(11)
    browser.check_widths(page, "instances")
    page.keyboard.press("Tab")
    page.keyboard.type("nobody")
    expect(page.get_by_text("No instance matches.")).to_be_visible()
    page.get_by_label("Search").fill("plan=<img src=y>")
    expect(rows).to_have_count(1)
    page.reload()
    expect(rows).to_have_count(1)
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)

    expect(page.get_by_role("heading", level=1)).to_have_text(f"sales/notes/{HOSTILE}")
    assert page.url.endswith(made)
    events = region(page, "Timeline").locator("td:first-child")
    expect(events).to_have_text(["wake", "sleep", "checkpoint", "bake", "start"])
    host = fleet.owner(made)
    host.machine(made).guest.log(f"{HOSTILE} {token('AGENTS')}")
    expect(region(page, "Log")).to_contain_text(HOSTILE)
    expect(region(page, "Log")).not_to_contain_text(token("AGENTS"))
    host.loop.call_soon_threadsafe(host.machine(made).die)
    expect(events.first).to_have_text("crash")
    browser.check_widths(page, "instance")
    page.goto(f"{fleet.host.url}/console#/instances/sales%2Fnone%zz")
    expect(page.get_by_role("alert")).to_contain_text("no host has this instance")


def test_checkpoints_are_compared_and_one_is_restored_after_a_confirmation(fleet, page):
    path = shop.create(fleet)
    for name in ("first", "second"):
        fleet.ok("POST", f"{path}/-/", name.encode())
        fleet.ok("POST", f"{path}/checkpoints", {"name": name})
    view = f"instances/sales%2Fnotes%2F{path.rpartition('/')[2]}/checkpoints"
    visit(page, fleet, view, by="VIEWER")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    visit(page, fleet, view)
    page.get_by_role("button", name="Compare").click()
    expect(region(page, "Compare")).to_contain_text("files:")
    browser.check_widths(page, "checkpoints")

    page.get_by_role("button", name="Restore first").click()
    expect(page.get_by_role("dialog")).to_contain_text("It loses what it has done in the last")
    browser.check_widths(page, "restore")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    assert fleet.ok("GET", f"{path}/-/")["notes"] == ["first", "second"]
    page.get_by_role("button", name="Restore first").click()
    page.get_by_role("dialog").get_by_role("button", name="Restore").click()
    expect(page.get_by_role("status")).to_contain_text("It went back to first. To undo that")
    assert fleet.ok("GET", f"{path}/-/")["notes"] == ["first"]


def test_cost_is_plotted_by_tenant_agent_and_user(fleet, page):
    fleet.ok("GET", "/v1/agents/other/notes/bob/-/", by="OTHER")
    fleet.ok("GET", "/v1/agents/sales/clerk/1/-/")
    for key, calls in ((HOSTILE, 30), *((key, 10) for key in shop.keys_on(fleet, "beta"))):
        made = create(fleet, key)
        assert {shop.ask_model(fleet, made) for _ in range(calls)} == {200}
    shop.ask_model(fleet, made, "unheard-of")
    visit(page, fleet, "cost", by="VIEWER")
    names = page.locator("td:first-child")
    expect(names).to_have_text(["sales", "other"])
    expect(page.locator(".tile", has_text="Models")).to_contain_text("$18.40")
    expect(page.get_by_text("lack these models")).to_contain_text("unheard-of")
    page.get_by_role("link", name="sales").click()
    expect(names).to_have_text(["sales/notes", "sales/clerk"])
    page.get_by_role("link", name="By user").click()
    expect(page.locator("tbody tr").first).to_contain_text(f"sales/notes/{HOSTILE}")
    expect(page.locator("tbody tr").first).to_contain_text("$13.80")
    assert page.get_by_role("img", name="Cost by user").locator("rect").count() >= 3
    browser.check_widths(page, "cost")
    page.get_by_role("button", name="Sign out").click()
    visit(page, fleet, "cost?by=user", by="OUTSIDER")
    expect(names).to_have_text(["other/notes/bob"])


def test_cost_says_that_a_lost_hosts_records_end_early(fleet, page):
    fleet.ok("GET", "/v1/agents/sales/clerk/1/-/")
    metering = fleet.host.manager.metering
    copy = metering.meter.path.with_name("meters") / "gamma@1.db"
    copy.parent.mkdir()
    meter_copies.write(metering.meter.path, copy, time.time(), ())
    with contextlib.closing(sqlite3.connect(copy)) as database, database:
        database.execute("CREATE TABLE lost AS SELECT ? AS recovered", [time.time()])
    visit(page, fleet, "cost", by="VIEWER")
    expect(page.get_by_text("The records of the lost gamma end at the last backup")).to_be_visible()
    expect(page.locator(".tile").first).to_contain_text("≥")
    browser.check_widths(page, "cost-after-a-loss")


def test_a_page_that_an_agent_serves_is_not_in_the_consoles_origin(fleet, page):
    async def agent(_):
        script = "try { document.title = sessionStorage.token } catch { document.title = origin }"
        headers = {"Content-Security-Policy": "img-src *", "Service-Worker-Allowed": "/"}
        return web.Response(
            text=f"<script>{script}</script>", content_type="text/html", headers=headers
        )

    fleet.agent, path = agent, shop.create(fleet)
    visit(page, fleet, "fleet")
    expect(region(page, "Hosts")).to_be_visible()
    # A proxy in front of the ingress may add a client's token to a browser's requests.
    page.set_extra_http_headers({"Authorization": f"Bearer {token('WEB')}"})
    reply = page.goto(f"{fleet.host.url}/v1/tenants/sales{path}/-/")
    assert (page.title(), "service-worker-allowed" in reply.headers) == ("null", False)


@pytest.mark.parametrize("call", ["search", "spending"])
def test_an_operator_of_one_tenant_learns_nothing_of_another(fleet, call):
    made = create(fleet, "ann")
    path = f"/v1/hosts/{fleet.owner(made).name}/control/{call}"
    asked = {"since": 0, "by_user": True, "users": [made]}
    assert "ann" in str(fleet.ok("POST", path, asked, by="VIEWER"))
    assert "ann" not in str(fleet.ok("POST", path, asked, by="OUTSIDER"))
    assert fleet.ask("POST", path, {**asked, "tenants": ["sales"]}, by="OUTSIDER").status == 403
    assert fleet.ask("POST", path, asked).status == fleet.ask("GET", "/v1/operator").status == 403
