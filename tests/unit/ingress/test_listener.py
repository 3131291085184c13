"""Addresses, tokens, certificates, ports and limits."""

import asyncio
import socket
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleetspec.contract import access, users
from fleetspec.contract.ingress import Address
from fleetspec.ingress import addresses, connections
from fleetspec.relay.rejections import Rejection
from fleetspec.scheduler.ingress import admission
from fleetspec.scheduler.system.errors import OperationError
from tests.support import certificates
from tests.support.ingress import AGENT, KIOSK, NEXT, OTHER, WEB, head, until, with_site
from tests.support.ports import free_port

keys = st.text(max_size=80).filter(lambda key: not users.why_not_a_key(key))
targets = st.text("/-.%2Fa?&=", max_size=12).map("/".__add__)

CALLER = access.of_client("t", "web", ("call",), (), 1)


@given(keys, targets)
@example("-", "/-/x")
@example("..", "/../..")
@example("a/-/b", "//?")
@example("Ann+x@B.c %41\n", "/")
def test_any_key_and_path_come_out_as_they_went_in(key, target):
    raw = f"/v1/agents/t/a/{quote(key, safe='@+')}/-{target}"
    assert addresses.resolve(CALLER, raw, {("t", "a")}) == (
        Address(tenant="t", agent="a", key=key),
        target,
    )
    assert addresses.resolve(CALLER, f"/v1/agents/t/a/-{target}", ()) == (
        Address(tenant="t", agent="a"),
        target,
    )


@pytest.mark.parametrize(
    "rest", ["", "/", "/k", "//-/", "/a/b/-/", "/%zz/-/", "/%ff/-/", "/%00/-/", f"/{'k' * 257}/-/"]
)
def test_a_bad_address_is_refused(rest):
    with pytest.raises(Rejection) as caught:
        addresses.resolve(CALLER, f"/v1/agents/t/a{rest}", ())
    assert caught.value.status == 400


def test_an_address_without_its_users_key_says_so():
    with pytest.raises(Rejection, match="needs a KEY"):
        addresses.resolve(CALLER, "/v1/agents/t/a/-/chat", {("t", "a")})


@with_site
async def test_a_token_reaches_its_own_agents_and_learns_of_no_others(site, caplog):
    for token in (WEB, NEXT):
        status, seen = await site.ask(token=token)
        assert status == 200 and token not in str(seen)
    assert site.routed == [("demo", "notes", "", "client:web")] * 2
    paths = [f"{AGENT}/", "/v1/agents/nobody/notes/-/", "/v1/agents/demo/none/%zz/-/"]
    answers = [await site.ask(path, token=t) for path in paths for t in (OTHER, WEB[:-1], "")]
    assert answers == [(401, answers[0][1])] * 9
    answers = [await site.ask(path, token=KIOSK) for path in paths[::2]]
    assert answers == [(403, answers[0][1])] * 2
    assert len(site.routed) == 2
    assert (await site.ask("/v1/agents/demo/guide/-/", token=KIOSK))[0] == 200
    assert await site.ask("/v1/health", token="") == (200, {"ok": True})
    await until(lambda: "401 unauthorized" in caplog.text)
    assert "planted" not in caplog.text


@with_site
async def test_a_refusal_tells_the_application_little_and_the_journal_all(site, caplog):
    for code, status in (
        ("limited", 429),
        ("damaged", 503),
        ("quarantined", 423),
        ("unknown", 404),
    ):
        site.refusal = OperationError(code, f"/var/lib/{code}; run `fleetspec`")
        async with site.request() as reply:
            assert reply.status == status
            assert ("Retry-After" in reply.headers) == (status in (429, 503))
            assert "/var/lib" not in await reply.text()
        await until(lambda code=code: f"/var/lib/{code}" in caplog.text)


@with_site
async def test_a_reload_that_cannot_be_served_changes_nothing(site):
    good, other = certificates.issue(), certificates.issue()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for files, changes, words in (
            ((good[1], good[1]), {}, "is not a certificate"),
            ((good[0], good[0]), {}, "is not a private key"),
            ((good[0], other[1]), {}, "is not the key of"),
            (certificates.issue(days=-1), {}, "expired on"),
            (good, {"port": taken.getsockname()[1]}, "another program has the port"),
            (good, {"web": ["planted"]}, "demo/web is not 16 to"),
            (good, {"web": [OTHER]}, "demo/web and the client other/app have the same token"),
        ):
            site.install(*files)
            with pytest.raises(OperationError, match=words) as caught:
                await site.reload(**{"web": [NEXT], **changes})
            assert "planted" not in str(caught.value) and "BEGIN" not in str(caught.value)
            reader, _writer = await site.connect(head())
            assert b" 200 " in await reader.readline()


@with_site
async def test_a_reload_changes_the_certificate_tokens_address_and_port(site):
    site.install(*certificates.issue())
    await site.reload(web=[NEXT], address="127.0.0.2")
    await site.reload(web=[NEXT])
    assert [(await site.ask(token=token))[0] for token in (WEB, NEXT)] == [401, 200]
    before = site.port
    await site.reload(port=free_port())
    assert (await site.ask())[0] == 200
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", before)


@with_site
async def test_one_instance_or_tenant_cannot_take_every_place(site, monkeypatch):
    monkeypatch.setattr(admission, "PER_HOST", 8)
    monkeypatch.setattr(admission, "PER_INSTANCE", 3)
    site.awake.clear()
    held = []

    async def hold(path, **options):
        held.append(asyncio.create_task(site.ask(path, **options)))
        await until(lambda: len(site.routed) == len(held))

    for _ in range(3):
        await hold(AGENT)
    assert "instance has 3" in (await site.ask())[1]["message"]
    await hold("/v1/agents/demo/notes/a/-/")
    status, answer = await site.ask("/v1/agents/demo/notes/b/-/")
    assert status == 429 and "its share" in answer["message"]
    await hold("/v1/agents/other/notes/-/", token=OTHER)
    site.awake.set()
    assert [status for status, _ in await asyncio.gather(*held)] == [200] * 5
    assert (await site.ask())[0] == 200


@with_site
async def test_silent_strangers_give_way_and_are_cut(site, monkeypatch):
    monkeypatch.setattr(connections, "MOST", 4)
    known = await site.connect(head())
    await known[0].readuntil(b"}}")
    silent = [await asyncio.open_connection("127.0.0.1", site.port) for _ in range(4)]
    assert await silent[0][0].read() == b""
    known[1].write(head().encode())
    assert b" 200 " in await known[0].readline()
    monkeypatch.setattr(connections, "FIRST_REQUEST_SECONDS", 0.1)
    slow = await asyncio.open_connection("127.0.0.1", site.port)
    assert await slow[0].read() == b""


@with_site
async def test_an_idle_connection_is_closed_after_keep_alive(site):
    lasting = await site.connect(head())
    await lasting[0].readuntil(b"}}")
    await site.reload(keep_alive=0.05)
    brief = await site.connect(head())
    assert b" 200 " in await brief[0].read()
    lasting[1].write(head().encode())
    assert b" 200 " in await lasting[0].readline()


@with_site
async def test_idle_connections_give_way_to_new_ones(site, monkeypatch):
    monkeypatch.setattr(connections, "MOST", 2)
    opened = []
    for _ in range(3):
        opened.append(await site.connect(head()))
        assert b" 200 " in await opened[-1][0].readuntil(b"}}")
    assert b" 200 " not in await opened[0][0].read()


@with_site
async def test_bad_or_large_headers_are_refused_and_never_logged(site, caplog):
    for request in (
        head("GET", f"X: {WEB}\x01"),
        head("GET", f"X: {WEB * 500}"),
        head("GET", *(f"X-{n}: x" for n in range(200))),
        head("GET", *(f"X-{n}: {'x' * 8000}" for n in range(5)))[:-2],
        head("CONNECT", "Connection: close"),
        head("POST", "Content-Length: 1", "Transfer-Encoding: chunked"),
    ):
        reader, _writer = await site.connect(request)
        answer = await reader.read()
        assert b" 400 " in answer and b'"invalid"' in answer and b"planted" not in answer
    assert not site.routed and "planted" not in caplog.text


@with_site
async def test_a_refusal_is_logged_without_the_users_key(site, caplog):
    name = "demo/chat/Ann\nSmith"
    site.refusal = OperationError("unknown", f"there is no instance {name!r} here")
    assert (await site.ask("/v1/agents/demo/chat/Ann%0ASmith/-/"))[0] == 404
    await until(lambda: caplog.records)
    (record,) = caplog.records
    assert "no instance 'demo/chat/(user)' here" in record.message
    assert "Smith" not in str(vars(record))


@pytest.mark.parametrize("path", ["/v1/health?x", "/approvals?utm=1"])
@with_site
async def test_a_query_does_not_hide_a_route_that_needs_no_token(site, path):
    async with site.session.get(site.url(path), ssl=site.trust) as reply:
        assert reply.status == 200
