"""When requests share a lease and a connection."""

import asyncio

import pytest
from aiohttp import web

from fleetspec.ingress import spares
from tests.support.ingress import NEXT, until, with_site


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Even on a slow machine, each of a test's requests closely follows the last."""
    monkeypatch.setattr(spares, "IDLE_SECONDS", 0.5)
    monkeypatch.setattr(spares, "SHARED_SECONDS", 60)


async def keep_asking(site, condition):
    while not condition():
        assert (await site.ask())[0] == 200
        await asyncio.sleep(0.01)


async def warm_up(site):
    """Ask until a request has needed no lease of its own."""
    await keep_asking(site, lambda: site.tally.requests > site.woken)


@with_site
async def test_close_requests_share_a_lease_until_it_is_old_or_the_spec_changes(site, monkeypatch):
    await warm_up(site)
    before = site.woken
    assert ([(await site.ask())[0] for _ in range(5)], site.woken) == ([200] * 5, before)
    await site.reload(web=[NEXT])
    await until(lambda: site.open == 0)
    await site.reload()
    await warm_up(site)
    monkeypatch.setattr(spares, "SHARED_SECONDS", 0)
    before = site.woken
    assert ([(await site.ask())[0] for _ in range(5)], site.woken) == ([200] * 5, before + 5)
    await until(lambda: site.open == 0)


@with_site
async def test_an_agent_that_closes_without_a_word_loses_no_request(site):
    async def agent(request):
        asyncio.get_running_loop().call_later(0.1, request.transport.close)
        request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
        request.transport.write(b"Content-Length: 2\r\n\r\n{}")
        await asyncio.Future()

    site.agent, deadline = agent, asyncio.get_running_loop().time() + 1
    await keep_asking(site, lambda: asyncio.get_running_loop().time() > deadline)
    await until(lambda: site.tally.requests == site.woken)


@with_site
async def test_a_request_on_a_reused_connection_is_not_sent_again(site):
    arrived = []

    async def hang_up(request):
        arrived.append(request)
        request.transport.abort()
        return web.Response()

    await warm_up(site)
    site.agent = hang_up
    assert ((await site.ask())[1]["error"], len(arrived)) == ("interrupted", 1)
