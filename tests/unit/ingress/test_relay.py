"""What passes between a caller and an agent, and how it ends when either fails."""

import asyncio
import hashlib
import os
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.ingress import scheduler, spares, visits
from fleetspec.relay import forwarding
from fleetspec.relay.websocket import Frames
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system.errors import OperationError
from tests.support.ingress import AGENT, NEXT, head, until, with_site
from tests.support.ports import free_port

PIECE, PIECES = os.urandom(2**16), 1024


async def endless(request):
    """An echoing WebSocket, a reply that never begins, or a stream that never ends."""
    if "Upgrade" in request.headers:
        socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
        await socket.prepare(request)
        async for message in socket:
            if message.data == "leave":
                await socket.close(code=4001, message=b"done")
            else:
                await socket.send_bytes(message.data)
        return socket
    if request.path != "/silent":
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: 1\n")
    return await asyncio.Future()


async def settled(progress):
    before = None
    while before != progress():
        before = progress()
        await asyncio.sleep(0.2)
    return before


@with_site
async def test_the_path_query_and_headers_pass_unchanged(site):
    for target in ("/a/../%2e%2F//b;c?x=%20+&x=/-/", "//other/", "/?"):
        line = head("GET", "Connection: close, X-Hop", "X-Hop: 1", "Fleetspec-Actor: x", "X-Own: é")
        reader, _writer = await site.connect(line.replace(f"{AGENT}/", AGENT + target))
        answer = (await reader.read()).decode()
        assert f'"path": "{target}"' in answer
        assert '"headers": {"Host": "here", "X-Own": "\\u00e9", "Connection": "close"}' in answer
        await asyncio.sleep(spares.IDLE_SECONDS)


@with_site
async def test_large_bodies_go_at_the_pace_of_the_reader(site):
    sent, read_now = {"up": 0, "down": 0}, asyncio.Event()

    async def upload():
        for sent["up"] in range(PIECES):
            yield PIECE

    async def agent(request):
        await read_now.wait()
        digest = hashlib.sha256()
        async for piece in request.content.iter_any():
            digest.update(piece)
        response = web.StreamResponse(headers={"Digest": digest.hexdigest()})
        await response.prepare(request)
        for sent["down"] in range(PIECES):
            await response.write(PIECE)
        return response

    site.agent = agent
    asking = asyncio.ensure_future(site.request(method="PUT", data=upload()))
    await until(lambda: sent["up"])
    assert await settled(lambda: sent["up"]) < PIECES / 2  # the kernel's buffers take some
    read_now.set()
    async with await asking as reply:
        assert await settled(lambda: sent["down"]) < PIECES / 2
        whole = hashlib.sha256(PIECE * PIECES).hexdigest()
        assert reply.headers["Digest"] == hashlib.sha256(await reply.read()).hexdigest() == whole


@with_site
async def test_a_body_is_asked_for_only_once_it_can_be_taken(site, monkeypatch):
    request = head("PUT", "Expect: 100-continue", "Content-Length: 2")
    site.refusal = OperationError("limited", "")
    reader, _writer = await site.connect(request)
    assert b" 429 " in await reader.readline()

    async def agent(request):
        return web.Response(body=await request.read())

    site.refusal, site.agent = None, agent
    reader, writer = await site.connect(request)
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"hi")
    assert b" 200 " in await reader.readuntil(b"\r\n\r\nhi")
    monkeypatch.setattr(forwarding, "STALL_SECONDS", 0.05)
    writer.write(head("PUT", "Content-Length: 2").encode() + b"h")
    assert b" 408 " in await reader.readline()


@with_site
async def test_a_websocket_keeps_its_subprotocol_messages_and_close_code(site):
    site.agent = endless
    async with site.websocket(protocols=["x", "chat"], max_msg_size=0) as socket:
        assert (socket.protocol, site.open) == ("chat", 1)
        await socket.send_bytes(PIECE * 100)
        assert await socket.receive_bytes() == PIECE * 100
        await socket.send_str("leave")
        assert (await socket.receive())[:3] == (aiohttp.WSMsgType.CLOSE, 4001, "done")
    await until(lambda: site.open == 0)


@given(st.lists(st.sampled_from([0, 1, 125, 126, 300, 2**16]), max_size=4), st.data())
def test_a_close_is_put_only_between_frames(sizes, data):
    stream, ends = b"", [0]
    for size in sizes:
        code, width = (size, 0) if size < 126 else (126, 2) if size < 2**16 else (127, 8)
        stream += bytes([0x82, code]) + (size.to_bytes(width) if width else b"") + b"\x88" * size
        ends.append(len(stream))
    cuts = data.draw(st.lists(st.integers(0, len(stream)) | st.sampled_from(ends)))
    frames, at = Frames(), 0
    for cut in sorted([*cuts, len(stream)]):
        frames.follow(stream[at:cut])
        at = cut
        assert frames.may_close == (cut in ends)
    frames.follow(b"\x88\x00")
    assert not frames.may_close


@with_site
async def test_a_caller_that_leaves_frees_its_agent_and_cancels_no_wake(site, monkeypatch):
    site.agent = endless
    reader, writer = await site.connect(head())
    await reader.readuntil(b"data: 1")
    writer.transport.abort()
    await until(lambda: site.open == 0)

    site.awake.clear()
    _, writer = await site.connect(head())
    await until(lambda: len(site.routed) == 2)
    writer.transport.abort()
    monkeypatch.setattr(scheduler, "HOLD_SECONDS", 0.1)
    assert (await site.ask())[1]["error"] == "unavailable"
    site.awake.set()
    await until(lambda: (site.woken, site.open) == (3, 0))


@with_site
async def test_a_request_is_sent_once_and_the_error_says_whether_it_arrived(site):
    arrived = []

    async def hang_up(request):
        arrived.append(request)
        request.transport.abort()
        return web.Response()

    async def switch(_):
        return web.Response(status=101, headers={"Connection": "Upgrade", "Upgrade": "websocket"})

    for site.agent in (hang_up, switch):
        status, answer = await site.ask()
        assert (status, answer["error"], len(arrived)) == (502, "interrupted", 1)
    site.agent_port = free_port()
    status, answer = await site.ask()
    assert (status, answer["error"]) == (503, "unavailable")
    await until(lambda: (site.tally.requests, site.tally.errors) == (3, 3))


@with_site
async def test_a_caller_learns_of_a_crash_loop_and_of_no_other_detail(site):
    site.refusal = OperationError("unavailable", "planted-detail")
    site.refusal.for_applications = "it is crash-looping"
    status, answer = await site.ask()
    assert (status, answer["error"], "planted" in answer["message"]) == (503, "unavailable", False)
    assert "crash-looping" in answer["message"]


@with_site
async def test_an_agent_cannot_blur_where_its_reply_ends(site):
    async def answer(raw, request=None):
        async def agent(asked):
            asked.transport.write(b"HTTP/1.1 " + raw)
            asked.transport.close()
            return web.Response()

        site.agent = agent
        reader, _writer = await site.connect(request or head("GET", "Connection: close"))
        return await reader.read()

    for raw in (
        b"200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"200 OK\r\nContent-Length: 9\r\nContent-Length: 0\r\n\r\n",
        b"200 OK\r\nContent-Length : 9\r\n\r\n",
        b"200 OK\r\nContent-Length: -1\r\n\r\n",
        b"200 OK\r\nX: a\x01\r\n\r\n",
        b"099 Odd\r\n\r\n",
    ):
        assert (await answer(raw)).startswith(b"HTTP/1.1 502 "), raw
    forged = await answer(b"429 No\r\nFleetspec-OperationError: x\r\nContent-Length: 2\r\n\r\nok")
    assert forged.endswith(b"\r\n\r\nok") and b"Refused" not in forged
    # Each of these asks to keep the connection, and reads until it is closed.
    short = await answer(b"200 OK\r\nContent-Length: 9\r\n\r\nok", head())
    assert b"interrupted" not in short and short.count(b"HTTP/1.1") <= 1
    old = head("GET", "Connection: keep-alive").replace("HTTP/1.1", "HTTP/1.0")
    assert (await answer(b"200 OK\r\n\r\nok", old)).endswith(b"\r\n\r\nok")
    heading = head("HEAD", "Connection: close")
    assert b"Length: 9\r\n" in await answer(b"200 OK\r\nContent-Length: 9\r\n\r\n", heading)


@pytest.mark.parametrize(
    ("cause", "error"), [("vm", "interrupted"), ("token", "unauthorized"), ("stop", "restarting")]
)
@with_site
async def test_open_requests_end_visibly(site, monkeypatch, cause, error):
    site.agent = endless
    silent = asyncio.create_task(site.ask(f"{AGENT}/silent"))
    await until(lambda: site.open)
    async with site.request() as stream, site.websocket() as socket:
        assert await stream.content.readline() == b"data: 1\n"
        if cause == "vm":
            site.callers.cut.set_result(None)
        elif cause == "token":
            await site.reload(web=[NEXT])
        else:
            monkeypatch.setattr(visits, "STOP_REPLY_SECONDS", 0.1)
            monkeypatch.setattr(visits, "STOP_STREAM_SECONDS", 0.1)
            await site.worker.finish()
        assert (await silent)[1]["error"] == error
        assert (await socket.receive()).data == aiohttp.WSCloseCode.GOING_AWAY
        with pytest.raises(aiohttp.ClientPayloadError):
            await stream.read()
    await until(lambda: site.open == 0)


@with_site
async def test_a_stop_answers_all_that_was_accepted(site):
    busy, idle = [await site.connect(head()) for _ in range(2)]
    for reader, _ in (busy, idle):
        await reader.readuntil(b"}}")
    site.awake.clear()
    held = await site.connect(head())
    await until(lambda: len(site.routed) == 3)
    finishing = asyncio.create_task(site.worker.finish())
    busy[1].write(head().encode())
    await until(lambda: len(site.routed) == 4)
    site.awake.set()
    for reader, _ in (held, busy):
        answer = await reader.read()
        assert b" 200 " in answer and b"\r\nConnection: close\r\n" in answer
    await finishing
    answer = await idle[0].read()
    assert b" 503 " in answer and b"Retry-After" in answer and b'"unavailable"' in answer


@with_site
async def test_a_notice_outlasts_sleeps_until_a_caller_has_been_told(site):
    await site.ask()
    row = SimpleNamespace(generation=2, notice=Notice.now("memory was lost", 2))
    assert site.callers.notice_after_sleep(row).generation == 3
    site.notice = row.notice
    await site.ask()
    await until(lambda: not site.open)
    assert site.callers.notice_after_sleep(row).generation == 2
