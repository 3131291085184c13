"""A second ingress that has no instance, and forwards to the first."""

import contextlib
import hashlib
import ssl
from unittest import mock
from urllib.parse import unquote

import aiohttp
from aiohttp import web

from fleetspec.contract.control import NOTICE_HEADER, REFUSED_HEADER
from fleetspec.contract.host import PeerConfig
from fleetspec.ingress import peers
from fleetspec.scheduler.ingress import settings, tls
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system.errors import OperationError
from tests.support.ingress import AGENT, WEB, Site, with_site
from tests.support.ports import free_port

OLD, NEW = b"an old secret", b"a new secret"


@contextlib.asynccontextmanager
async def door_to(owner, secrets=(OLD,), owners_secrets=(OLD,)):
    owner.peers = PeerConfig(port=free_port(), addresses={}, realms={"demo": ()})
    owner.peer_keys = {"demo": owners_secrets}
    await owner.reload()
    door = Site(owner.directory / "door")
    door.peers = PeerConfig(
        port=owner.peers.port, addresses={"owner": "127.0.0.1"}, realms={"demo": ("owner",)}
    )
    door.peer_keys, door.refusal = (
        {"demo": secrets},
        OperationError("misdirected", "", owner="owner"),
    )
    both = settings.listeners  # One machine has the peers' port once.
    with mock.patch.object(settings, "listeners", lambda r: dict([next(iter(both(r).items()))])):
        await door.reload()
    async with contextlib.aclosing(door):
        yield door


@with_site
async def test_a_request_arrives_as_if_it_had_come_straight(site):
    path = f"{AGENT}/a%2Fb/../c?d=%20"
    async with door_to(site) as door:
        (status, forwarded), (_, direct) = await door.ask(path), await site.ask(path)
    assert (status, forwarded["path"]) == (200, direct["path"])
    assert forwarded["headers"].keys() == direct["headers"].keys()
    assert site.routed == [("demo", "notes", "", "client:web")] * 2


@with_site
async def test_bodies_and_websockets_pass(site):
    async def agent(request):
        if request.method == "PUT":
            digest = hashlib.sha256(await request.content.read()).hexdigest()
            return web.json_response(digest)
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str((await socket.receive_str()).upper())
        await socket.close()
        return socket

    site.agent, body = agent, bytes(range(256)) * 2**14
    async with door_to(site) as door:
        answer = await door.ask(method="PUT", data=body, expect100=True)
        assert answer == (200, hashlib.sha256(body).hexdigest())
        async with door.websocket() as socket:
            await socket.send_str("hello")
            assert await socket.receive_str() == "HELLO"


@with_site
async def test_the_owners_refusal_stays_one_and_an_absent_owner_is_503(site):
    async with door_to(site) as door:
        site.refusal = OperationError("quarantined", "")
        async with door.request() as reply:
            assert (reply.status, reply.headers[REFUSED_HEADER]) == (423, "quarantined")
        with site.ports.switching([]):
            pass
        async with door.request(method="POST", data=b"once") as reply:
            assert (reply.status, reply.headers[REFUSED_HEADER]) == (503, "unavailable")
            assert reply.headers["Retry-After"]


@with_site
async def test_callers_get_the_hosts_notice_at_either_door_and_never_the_agents(site):
    async def agent(request):
        return web.Response(headers={NOTICE_HEADER: "forged"})

    async def notices(at):
        async with at.request(headers={NOTICE_HEADER: "echoed"}) as reply:
            return [unquote(text) for text in reply.headers.getall(NOTICE_HEADER, [])]

    site.agent, text = agent, "memory was lost (caf\u00e9\r\nSet-Cookie: x)"
    async with door_to(site) as door:
        for generation, told in ((1, []), (2, [text])):
            site.notice = Notice.now(text, generation)
            assert [await notices(at) for at in (site, door)] == [told, told]


@with_site
async def test_hosts_must_share_a_key_and_one_is_enough(site):
    async with door_to(site, secrets=(NEW, OLD)) as door:
        assert (await door.ask())[0] == 200
    async with door_to(site, secrets=(NEW,)) as door:
        assert (await door.ask())[0] == 503
    assert len(site.routed) == 1


@with_site
async def test_the_peers_port_takes_neither_plain_text_nor_an_applications_token_alone(site):
    anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
    options = {"headers": {"Authorization": f"Bearer {WEB}"}, "ssl": anyone}
    async with door_to(site):
        url = f"://127.0.0.1:{site.peers.port}{AGENT}/"
        name = tls.peer_identity(OLD).name
        async with site.session.get(f"https{url}", server_hostname=name, **options) as reply:
            assert reply.status == 401
        for scheme in ("http", "https"):
            with contextlib.suppress(aiohttp.ClientError):
                await site.session.get(f"{scheme}{url}", **options)
    assert site.routed == []


@with_site
async def test_a_request_that_goes_round_in_circles_is_refused(site):
    async with door_to(site) as door:
        site.peers, site.refusal = door.peers, door.refusal
        await site.reload()
        assert (await door.ask())[0] == 503
    assert len(site.routed) == peers.MOST_HOPS
