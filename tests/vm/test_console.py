"""The console over SSH, and what it shows of real VMs."""

import json
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from fleetspec.contract import control
from tests.support import browser
from tests.support.waiting import eventually

RECEIVER = """
import http.server, socketserver
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/run/traces", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer(("127.0.0.1", 4318), Handler).serve_forever()
"""


@pytest.fixture
def url(lab):
    with lab.start("console", "--no-browser") as console:
        try:
            yield console.stdout.readline().split()[-1]
        finally:
            console.terminate()


@pytest.mark.needs("subject")
def test_the_console_opens_over_ssh_and_only_with_its_link(subject, url):
    subject.ask()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(url.replace("/console", "/v1/operator"))
    with browser.page() as page:
        page.goto(url)
        expect(page.get_by_role("region", name="Hosts")).to_contain_text(" by ")
        page.get_by_role("link", name="Awake").click()
        page.get_by_role("link", name=subject.name, exact=True).click()
        expect(page.get_by_role("region", name="Timeline")).to_contain_text("booted and coherent")
        assert "token" not in page.url


@pytest.mark.full
@pytest.mark.needs("chat")
def test_a_real_agent_is_compared_restored_and_priced_with_its_forks(lab, host, agents, url):
    ann = agents("demo/chat/ann")
    ann.ask("/history")
    ann.checkpoint("before")
    ann.sh("head -c 32M /dev/urandom > /data/big; sync")
    ann.checkpoint("after")
    forks = [host.agent(each.name) for each in ann.call(control.FORK, count=3)]
    for fork in forks:
        fork.sleep()

    def stored():
        rows = (json.loads(host.sh(f"cat {fork.directory}/instance.json")) for fork in forks)
        return sorted(row["stored_bytes"] for row in rows)

    eventually(lambda: min(stored()), 60)
    *others, first = stored()
    assert first - max(others) > 24 * 2**20  # Only one of them pays for the file.
    report = json.loads(lab.run("cost", "--by", "user", "--json").stdout)
    (user,) = (each for each in report["users"] if each["id"] == ann.info.id)
    assert (user["user"], user["snapshot_written_bytes"] > 2**25) == ("ann", True)
    with browser.page() as page:
        page.goto(url)
        page.get_by_role("link", name="Cost").click()
        page.get_by_role("link", name="By user").click()
        page.get_by_role("link", name=ann.name).click()
        page.get_by_role("link", name="Checkpoints").click()
        for label, checkpoint in zip(("From", "To"), ann.checkpoints()[-3:], strict=False):
            page.get_by_role("combobox", name=label).select_option(checkpoint.id)
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("pre").last).to_contain_text("/data/big", timeout=300_000)
        page.get_by_role("button", name="Restore before").first.click()
        page.get_by_role("dialog").get_by_role("button", name="Restore").click()
        expect(page.get_by_role("status")).to_contain_text("went back", timeout=300_000)
        browser.check_widths(page, "real-checkpoints")
    assert "big" not in ann.sh("ls /data")


@pytest.mark.full
@pytest.mark.needs("chat")
def test_a_real_agent_sleeps_by_auto_is_traced_and_runs_out_of_time(lab, host, app, agents):
    bob, before = agents("demo/chat/bob"), (lab.directory / "fleet.yaml").read_bytes()
    host.sh("cat > /run/t.py; systemd-run --collect --unit traces python3 /run/t.py", RECEIVER)
    try:
        with lab.edit() as fleet:
            fleet["tracing"] = {"endpoint": "http://127.0.0.1:4318/v1/traces"}
            fleet["suspend_policies"]["learns"] = {"idle_after": "auto", "delay_budget": "none"}
            chat = fleet["tenants"]["demo"]["agents"]["chat"]
            chat["suspend"], chat["per_user"]["budget"] = "learns", {"awake_per_day": "4m"}
        lab.run("apply", "--yes", timeout=900)
        for _ in range(2):
            app.ask(bob.name, "/history")
            eventually(lambda: bob.info.state == "asleep", 120)
        assert 1 <= bob.info.thresholds["idle_after"] < 60
        eventually(lambda: '"name": "wake"' in host.sh("cat /run/traces"))

        def is_refused():
            with app.send(bob.name, "/history") as reply:
                return b"awake_per_day" in reply.read()

        eventually(is_refused, 300)
        eventually(lambda: bob.info.state == "asleep", 60)
    finally:
        host.sh("systemctl stop traces; rm -f /run/traces")
        (lab.directory / "fleet.yaml").write_bytes(before)
        lab.run("apply", "--yes", timeout=900)
