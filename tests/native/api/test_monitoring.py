"""Traces in a real OpenTelemetry receiver, and the dashboard's queries in a real Prometheus."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
from aiohttp import web

from fleetspec.contract import control, transit
from fleetspec.scheduler.tracing import export
from tests.support import operator_tools, prometheus, shop
from tests.support.live_fleet import token
from tests.support.ports import free_port
from tests.support.waiting import eventually

TRACE, CALLER = "4b" * 16, "0c" * 8
CHAT = "/v1/agents/sales/notes/secret-key/-/private-path"


@pytest.fixture
def traced(start, service, monkeypatch):
    """Its agent calls the model in each request, and passes `traceparent` on if it is asked to."""
    monkeypatch.setattr(export, "_EVERY_SECONDS", 0.05)

    def begin(endpoint=f"{service.url}/traces", **more):
        spec = shop.with_model(service, ("alpha",))
        spec["tracing"] = {"endpoint": endpoint, "headers": {"X-Key": {"env": "TRACES"}}, **more}
        fleet = start(spec)

        async def agent(request):
            own = fleet.machines[request.transport.get_extra_info("peername")[1]].id
            given = request.headers.get("traceparent")
            headers = {"traceparent": request.query.get("as", given)} if request.query else {}
            await asyncio.to_thread(shop.ask_model, fleet, own, headers=headers)
            return web.json_response(given)

        fleet.agent = agent
        return fleet

    return begin


def spans(service):
    batches = (body["resourceSpans"][0]["scopeSpans"][0] for body in service.bodies("/traces"))
    return [span for batch in batches for span in batch["spans"]]


@pytest.mark.parametrize("query", ["", "?passes-it-on", f"?as=00-{'9' * 32}-{'9' * 16}-01"])
def test_a_trace_follows_a_request_through_its_wake_and_the_gateway(traced, service, query):
    fleet = traced()
    fleet.ok("GET", CHAT, headers={"traceparent": f"00-{'1' * 32}-{CALLER}-00"})
    fleet.host.call(control.SLEEP, instance="sales/notes/secret-key")
    given = fleet.ok("GET", CHAT + query, headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
    eventually(lambda: "request" in [span["name"] for span in spans(service)])
    by_id = {span["spanId"]: span["name"] for span in spans(service)} | {CALLER: "caller"}
    assert {span["name"]: by_id[span["parentSpanId"]] for span in spans(service)} == {
        "request": "caller",
        "wake": "request",
        "call model": "request",
        "call": "call model",
    }
    assert {span["traceId"] for span in spans(service)} == {TRACE}
    assert by_id[given.split("-")[2]] == "request"
    assert not re.search("secret-key|private-path", json.dumps(spans(service)))
    assert service.got[-1].headers["X-Key"] == token("TRACES")


def test_status_reports_an_endpoint_that_fails_and_the_spans_that_it_cost(traced, monkeypatch):
    monkeypatch.setattr(export, "_MOST_WAITING", 2)
    fleet = traced(f"http://127.0.0.1:{free_port()}/")
    assert fleet.ok("GET", CHAT, headers={"traceparent": "nonsense"}).startswith("00-")
    eventually(lambda: len(fleet.host.call(control.STATUS).problems) == 2)
    failure, loss = fleet.host.call(control.STATUS).problems
    assert "check `tracing.endpoint`" in failure and "spans were dropped" in loss


def test_a_real_receiver_shows_the_trace(traced, tmp_path):
    """otel-tui is built on the OpenTelemetry Collector's receiver, and draws what that decodes."""
    port, screen = free_port(), tmp_path / "screen"
    options = f"--host 127.0.0.1 --http {port} --grpc {free_port()} --disable-internal-metrics"
    line = f"stty rows 50 cols 200; exec {operator_tools.program('otel-tui')} {options}"
    env = {"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(tmp_path)}
    with running("script", "-qfc", line, screen, env=env, stdin=subprocess.PIPE):
        fleet = traced(f"http://127.0.0.1:{port}/v1/traces")
        fleet.ok("GET", CHAT)

        def shown():
            text = screen.read_text(errors="replace") if screen.exists() else ""
            return re.sub(r"\x1b[\[(][0-9;?]*[a-zA-Z]", "", text)

        eventually(lambda: "fleetspec" in shown().partition("\n")[2])
        eventually(lambda: not fleet.host.call(control.STATUS).problems)


@contextlib.contextmanager
def running(*command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        try:
            yield
        finally:
            process.terminate()


def test_every_query_of_the_dashboard_has_an_answer(start, service, tmp_path):
    port, target = free_port(), free_port()
    scrape = {"job_name": "fleetspec", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    dashboard = json.loads((prometheus.ROOT / "monitoring/dashboard.json").read_text())
    unanswered = {each["expr"] for panel in dashboard["panels"] for each in panel["targets"]}
    variables = [own["query"] for own in dashboard["templating"]["list"] if own["type"] == "query"]
    unanswered |= {re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2!=""}', q) for q in variables}

    def is_answered(query):
        query = re.sub(r"\$(host|tenant)", ".*", query).replace("$__rate_interval", "1m")
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.urlopen(url) as reply:
            return any(each["value"][1] != "NaN" for each in json.load(reply)["data"]["result"])

    with running(
        "prometheus",
        f"--web.listen-address=127.0.0.1:{port}",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        cwd=tmp_path,
    ):
        fleet = start(shop.with_model(service, ("alpha",)) | {"metrics": {"port": target}})
        backup = transit.BackupStatus(every=900, behind=3)
        fleet.host.manager.hooks.backup = type("Backup", (), {"status": lambda: backup})
        crashing = fleet.host.machine(shop.create(fleet, "alpha").rpartition("/")[2])
        fleet.host.loop.call_soon_threadsafe(crashing.die)
        deadline = time.monotonic() + 60
        while unanswered and time.monotonic() < deadline:
            fleet.ok("GET", CHAT)
            fleet.host.call(control.SLEEP, instance="sales/notes/secret-key")
            fleet.ask("GET", "/v1/agents/sales/none/-/")
            time.sleep(0.3)
            with contextlib.suppress(OSError):
                unanswered -= set(filter(is_answered, unanswered))
    assert unanswered == set()
