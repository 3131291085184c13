"""Buckets that are distant, or differ from Amazon's: a real MinIO behind a proxy on loopback."""

import asyncio
import contextlib
import re
import socket
import threading
from collections import defaultdict

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from fleetspec.contract import control
from fleetspec.scheduler.backup import uploads
from fleetspec.ssh.errors import RefusedError
from tests.native.hosts import CLERK
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)

CONDITIONS = ("If-Match", "If-None-Match")


@contextlib.contextmanager
def serving(handler):
    """Yields the URL of a server on loopback that gives every request to `handler`."""
    loop, app = asyncio.new_event_loop(), web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", handler)
    runner, listener = web.AppRunner(app), socket.create_server(("127.0.0.1", 0))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Proxy:
    """Passes requests to MinIO. A test replaces `answer` to change what the store does."""

    def __init__(self, store):
        self.store, self.seen = store, []
        self.in_flight = self.most_in_flight = 0
        self.answer = self.forward

    async def handle(self, request):
        self.seen.append((request.method, request.path))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await request.read()
            return await self.answer(request)
        finally:
            self.in_flight -= 1

    async def forward(self, request):
        url = URL(self.store.url + request.raw_path, encoded=True)
        sent = {"headers": request.headers, "data": await request.read() or None}
        async with aiohttp.request(request.method, url, **sent) as reply:
            kept = {
                k: v for k, v in reply.headers.items() if k.lower() in ("etag", "last-modified")
            }
            return web.Response(status=reply.status, headers=kept, body=await reply.read())


def error(status, code):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code></Error>")


@pytest.fixture
def proxy(minio):  # noqa: F811
    proxy = Proxy(minio)
    with serving(proxy.handle) as url:
        proxy.section = section(minio) | {"endpoint": url}
        yield proxy


def with_users(sites, proxy, count):
    site = sites({"per_user": {"max": 99}}, backup=proxy.section)
    site.ids = [site.start(f"{CLERK}/user-{number}") for number in range(count)]
    for number in range(count):
        site.write("fact", f"{CLERK}/user-{number}")
    return site


def test_a_round_sends_a_bounded_number_of_instances_at_once_and_each_in_order(sites, proxy):
    site, held, all_came = with_users(sites, proxy, uploads.AT_ONCE + 3), [], asyncio.Event()

    async def hold_the_first_parcels(request):
        if "/parcel-" in request.path:
            held.append(request)
            if len(held) == uploads.AT_ONCE:
                all_came.set()
            with contextlib.suppress(TimeoutError):  # Only a failing test waits this long.
                await asyncio.wait_for(all_came.wait(), 30)
            all_came.set()
        return await proxy.forward(request)

    proxy.answer = hold_the_first_parcels
    site.back_up()
    assert proxy.most_in_flight == uploads.AT_ONCE > 1

    proxy.answer = proxy.forward
    written = [path for method, path in proxy.seen if method == "PUT" and "/blobs/" in path]
    assert len(written) == len(set(written))
    proxy.seen.clear()
    for number in range(len(site.ids)):
        site.write("more", f"{CLERK}/user-{number}")
    site.back_up()
    steps = defaultdict(str)
    for method, path in proxy.seen:
        if method != "GET" and (found := re.search(r"/(records|instances)/(\w+)(/parcel)?", path)):
            kind = "record" if found[1] == "records" else "parcel" if found[3] else "file"
            steps[found[2]] += "delete " if method == "DELETE" else f"{kind} "
    assert steps.keys() == set(site.ids)
    assert all(re.fullmatch("(file )+parcel record (delete )+", each) for each in steps.values())
    site.recover()
    assert site.facts(f"{CLERK}/user-0") == ["fact", "more"]


def test_an_outage_ends_a_round_early_and_leaves_nothing_in_flight(sites, proxy):
    site = with_users(sites, proxy, 2 * uploads.AT_ONCE)

    async def fail_from_the_first_instance_on(request):
        if any("/instances/" in path for _, path in proxy.seen):
            return error(403, "AccessDenied")
        return await proxy.forward(request)

    proxy.answer = fail_from_the_first_instance_on
    assert "AccessDenied" in site.call("alpha", control.BACK_UP).failure
    assert proxy.in_flight == 0
    saved = (
        site.call("alpha", control.SNAPSHOTS, instance=f"{CLERK}/user-{number}")
        for number in range(len(site.ids))
    )
    assert not all(saved)
    proxy.answer = proxy.forward
    site.back_up()
    assert sum("/records/" in name for name in proxy.store.objects()) == len(site.ids)


def test_a_store_that_takes_only_unquoted_etags_works_also_after_a_restart(sites, proxy):
    """DigitalOcean Spaces and some releases of Ceph are such stores."""

    async def refuse_quotes(request):
        if '"' in request.headers.get("If-Match", ""):
            return error(412, "PreconditionFailed")
        return await proxy.forward(request)

    proxy.answer = refuse_quotes
    site = sites(backup=proxy.section)
    site.start()
    for fact in ("one", "two", "three"):
        site.write(fact)
        site.back_up()
        site.restart("alpha")
    site.recover()
    assert site.facts() == ["one", "two", "three"]
    with pytest.raises(RefusedError, match="another host owns"):
        site.act("dispatching", witnessed=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ignores both", "it ignores If-None-Match"),
        ("ignores If-Match", "it ignores If-Match"),
        ("ignores unquoted ETags", "it ignores If-Match"),
        ("refuses If-Match", "it refuses If-Match with the right ETag"),
        ("implements neither", "it says NotImplemented"),
    ],
)
def test_a_store_without_conditional_writes_is_refused_with_the_cause(sites, proxy, fault, cause):
    async def answer(request):
        match = request.headers.get("If-Match", "")
        is_conditional = any(name in request.headers for name in CONDITIONS)
        if "delete" in request.query or (fault == "implements neither" and is_conditional):
            return error(400, "NotImplemented")
        if (fault == "refuses If-Match" and match) or ("unquoted" in fault and '"' in match):
            return error(412, "PreconditionFailed")
        if match or (fault == "ignores both" and is_conditional):
            name = request.path.removeprefix("/vault/")
            stored = await proxy.store.client.put_async(name, await request.read())
            return web.Response(headers={"ETag": stored["e_tag"]})
        return await proxy.forward(request)

    proxy.answer = answer
    site = sites(backup=proxy.section)
    for call in (control.CHECK_BACKUP, control.BACK_UP):
        with pytest.raises(RefusedError, match=f"{cause}.*Amazon S3.*Google Cloud Storage"):
            site.call("alpha", call)
    assert proxy.store.objects() == {}
