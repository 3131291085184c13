"""A cancelled MCP request must not reach its server."""

import asyncio
import contextlib

import pytest
from mcp import Client

from tests.support import gateway
from tests.support.services import Service
from tests.support.tools import Crm
from tests.support.waiting import eventually


def call(number):
    params = {"name": "refund", "arguments": {"order": number}}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


def cancel(number):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}


def session(name):
    return {"Content-Type": "application/json", "Mcp-Session-Id": name}


@pytest.fixture
def site(tmp_path):
    with Service() as server, gateway.running(tmp_path, mcp_url=f"{server.url}/mcp") as site:
        site.calls = lambda: [body["id"] for body in server.bodies("/mcp") if "id" in body]
        yield site


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_call_that_the_sdk_cancels_is_withdrawn(tmp_path, mode):
    async def converse(site):
        async with Client(f"{site.url}/crm", mode=mode) as client:
            calling = asyncio.create_task(client.call_tool("refund", {}))
            await asyncio.to_thread(site.awaiting)
            calling.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await calling
            # The client stays connected, and can go on.
            await asyncio.to_thread(site.awaiting, "withdrawn")
            return (await client.call_tool("search", {"name": "next"})).content[0].text

    with Crm().running() as crm, gateway.running(tmp_path, mcp_url=crm.url) as site:
        assert asyncio.run(converse(site)) == "next"


def test_a_cancellation_withdraws_only_the_request_that_it_names(site):
    reply = site.begin("POST", "/crm", call(1), session("a"))
    action = site.awaiting()
    site.ask("POST", "/crm", cancel(2), session("a"))
    site.ask("POST", "/crm", cancel(1), session("b"))
    assert [each.id for each in site.actions("pending")] == [action.id]
    site.ask("POST", "/crm", cancel(1), session("a"))
    assert [each.id for each in site.actions("withdrawn")] == [action.id]
    assert "cancelled" in reply.result(30)[1]["error"]["message"]
    assert site.calls() == []

    # A client without a session counts from the start each time that it connects.
    again = site.begin("POST", "/crm", call(1), session("a"))
    site.decide("approve")
    assert again.result(30)[0] == 200 and site.calls() == [1]


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_call_that_is_cancelled_before_it_is_in_the_ledger_is_withdrawn(
    site, monkeypatch, hangs_up
):
    arrived, go_on, add = asyncio.Event(), asyncio.Event(), type(site.host.ledger).add

    async def slowly(ledger, action):
        arrived.set()
        await go_on.wait()
        await add(ledger, action)

    async def resume():
        go_on.set()

    monkeypatch.setattr(type(site.host.ledger), "add", slowly)
    connection = site.open("POST", "/crm", call(1), session("a"))
    site.scheduler.do(arrived.wait())
    if hangs_up:
        (open_call,) = site._gateway._open(site.instance).calls.values()
        connection.close()
        eventually(lambda: open_call.abandoned)
    else:
        site.ask("POST", "/crm", cancel(1), session("a"))
    site.scheduler.do(resume())
    site.awaiting("withdrawn")
    assert hangs_up or b"cancelled" in connection.getresponse().read()
    assert site.calls() == []
