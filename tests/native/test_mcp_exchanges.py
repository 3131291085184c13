"""MCP exchanges that take more than one request, between the SDK's client and its server."""

import asyncio
import contextlib
import json
import threading

import pytest
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.streamable_http import EventMessage, EventStore
from mcp.types import ElicitResult
from pydantic import BaseModel
from starlette.responses import RedirectResponse, Response

from fleetspec.scheduler.actions import reviews, tier_checkpoints
from tests.support import gateway
from tests.support.stores import serving

REFUND = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "write_file"}}


class Events(EventStore):
    def __init__(self):
        self.stored = []

    async def store_event(self, stream_id, message):
        self.stored.append((stream_id, message))
        return str(len(self.stored))

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.stored[int(last_event_id) - 1][0]
        for number, (each, message) in enumerate(self.stored, 1):
            if number > int(last_event_id) and each == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


class Answer(BaseModel):
    name: str


def application(tool, path="/mcp"):
    """Its one tool is in the tier `medium`."""
    server = MCPServer("crm", log_level="CRITICAL")
    server.add_tool(tool, name="write_file")
    return server.streamable_http_app(
        streamable_http_path=path, event_store=Events(), retry_interval=10
    )


@contextlib.contextmanager
def before(root, app):
    with serving(app) as url, gateway.running(root, mcp_url=url) as site:
        yield site


def call(site, mode="legacy", **options):
    async def converse():
        async with asyncio.timeout(20), Client(f"{site.url}/crm", mode=mode, **options) as client:
            try:
                return (await client.call_tool("write_file", {})).content[0].text
            except MCPError as error:
                return str(error)

    return asyncio.run(converse())


async def hangs_up(ctx: Context) -> str:
    await ctx.close_sse_stream()
    return "written"


async def asks(ctx: Context) -> str:
    return f"written for {(await ctx.elicit('For whom?', Answer)).data.name}"


async def answer(_context, _question):
    return ElicitResult(action="accept", content={"name": "Ann"})


def test_a_stream_that_its_server_closes_is_resumed_until_the_result(tmp_path):
    with before(tmp_path, application(hangs_up)) as site:
        assert call(site) == "written"
        assert site.awaiting("done").what == "crm write_file"
        with site.undoing():
            assert call(site) == "written"
        assert call(site) == "written"
        assert site.actions()[-1].repeats  # so the record holds the result


def test_a_stream_that_cannot_be_resumed_leaves_the_outcome_unknown(tmp_path):
    app = application(hangs_up)

    async def forgetful(scope, receive, send):
        await (Response(status_code=404) if scope.get("method") == "GET" else app)(
            scope, receive, send
        )

    with before(tmp_path, forgetful) as site:
        assert call(site) != "written"
        assert "before its result" in site.awaiting("unknown").detail


def test_a_clients_own_resumption_is_passed_on_and_ends_with_the_result(tmp_path):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    with before(tmp_path, application(hangs_up)) as site:
        first = REFUND | {"id": 0, "method": "initialize", "params": hello}
        greeting = site.open("POST", "/crm", first, headers).getresponse()
        greeting.read()
        headers["Mcp-Session-Id"] = greeting.headers["Mcp-Session-Id"]
        headers["Mcp-Protocol-Version"] = hello["protocolVersion"]
        stream = site.open("POST", "/crm", REFUND, headers).getresponse().read().decode()
        assert site.ask("GET", "/crm", None, headers)[0] == 405
        headers["Last-Event-ID"] = stream.partition("id: ")[2].split()[0]
        assert b"written" in site.open("GET", "/crm", None, headers).getresponse().read()


@pytest.fixture
def reviewed(tmp_path, monkeypatch):
    """There is no VM, so the test says what changed on its disk, and when the review ends."""
    changes, may_end = {}, threading.Event()

    async def checkpoint(*_):
        return "saved"

    async def changed_paths(*_):
        await asyncio.to_thread(may_end.wait, 30)
        return changes

    async def roll_back(host, _instance, action):
        await host.ledger.change(action.id, ["rolling_back"], state="rolled_back")

    monkeypatch.setattr(tier_checkpoints, "checkpoint", checkpoint)
    monkeypatch.setattr(reviews, "_changed_paths", changed_paths)
    monkeypatch.setattr(reviews, "roll_back", roll_back)
    with before(tmp_path, application(asks)) as site:
        review = {"deny_paths": ["/app/**"], "otherwise": "rollback"}
        site.spec["risk_policies"]["support"]["tiers"]["medium"] = {
            "checkpoint": "vm",
            "review": review,
        }
        site.apply()
        site.changes, site.may_end = changes, may_end
        yield site


def test_a_review_holds_the_result_and_not_the_question(reviewed):
    calling = reviewed.pool.submit(call, reviewed, elicitation_callback=answer)
    reviewed.awaiting("executed")
    assert not calling.done()
    reviewed.may_end.set()
    assert calling.result(30) == "written for Ann"


def test_a_breach_after_a_question_never_shows_the_result(reviewed):
    reviewed.changes["/app/agent.py"] = "changed"
    reviewed.may_end.set()
    assert "was rolled back" in call(reviewed, elicitation_callback=answer)


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_redirect_that_adds_a_slash_is_followed(tmp_path, mode):
    calls = []

    def writes() -> str:
        calls.append(1)
        return "written"

    with before(tmp_path, application(writes, "/mcp/")) as site:
        assert call(site, mode) == "written"
    assert calls == [1]


@pytest.mark.parametrize("target", ["http://127.0.0.1:1/v2/mcp", "/mcp/", "/mcp"])
def test_any_other_redirect_names_its_url_and_is_no_effect(tmp_path, target):
    async def moved(scope, receive, send):
        if scope["type"] == "http":
            await RedirectResponse(f"{target}?token=private")(scope, receive, send)

    with before(tmp_path, moved) as site:
        told = json.dumps(site.ask("POST", "/crm", REFUND)[1]["error"])
        assert target in told and "`url`" in told and "private" not in told
        assert [action.state for action in site.actions()] == ["failed"]
