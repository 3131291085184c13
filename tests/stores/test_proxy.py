"""The proxy through which a drill reaches its copies, with real clients and servers."""

import asyncio
import os
import socket
import struct

import pytest
from redis import AuthenticationError, Redis

from fleetspec.contract import layout
from fleetspec.scheduler.stores import naming, proxy
from tests.stores.harness import moved, store
from tests.support.stores import OPERATOR_PASSWORD, Postgres
from tests.support.tls import Authority


@pytest.fixture
def through(run):
    """Runs `work(port)` in a thread, while the store's proxy serves."""

    async def serve(memory, work):
        async with proxy.serving(memory) as port:
            return await asyncio.to_thread(work, port)

    return lambda memory, work: run(serve(memory, work))


def url_of(memory, port):
    url = naming.access(naming.proxied(memory, port), "first").url
    return url.replace(layout.HOST_ADDRESS, "127.0.0.1")


def exchange(port, request):
    """The first answer, which is empty if the proxy hangs up."""
    with socket.create_connection(("127.0.0.1", port), 60) as line:
        line.sendall(request)
        return line.recv(4096)


def live_and_drill(client, type, url):
    live = store(type, url)
    (drill,) = moved([live])
    client.url(live)
    client.url(drill)
    return live, drill


def test_postgres_admits_only_the_drills_role_and_has_tls_beyond_the_host(
    client, through, tmp_path
):
    authority = Authority(tmp_path)
    with Postgres() as server:
        server.reconfigure("hostssl all all all scram-sha-256", authority=authority)
        url = server.url.replace("sslmode=disable", f"sslrootcert={authority.certificate}")
        live, drill = live_and_drill(client, "postgres", url)

        def work(port):
            own = url_of(drill, port)
            for mode in ("disable", "prefer"):
                assert server.sql("SELECT user", own.replace("disable", mode)) == naming.user(drill)
            with pytest.raises(AssertionError, match="only with the credentials that it was given"):
                server.sql("SELECT 1", url_of(live, port))

        through(drill, work)


def test_postgres_passes_no_second_user_and_no_cancellation(client, postgres, through):
    live, drill = live_and_drill(client, "postgres", postgres.url)
    twice = f"\0\3\0\0user\0{naming.user(drill)}\0user\0{naming.user(live)}\0\0".encode()
    for body in (twice, struct.pack("!III", 80877102, 1, 1), b""):
        request = struct.pack("!I", len(body) + 4) + body
        assert b"it was given" in through(drill, lambda port, r=request: exchange(port, r))


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_admits_only_the_drills_user(client, redis, through, protocol):
    live, drill = live_and_drill(client, "redis", redis.url)
    key, value = f"{naming.place(drill)}k", b"\r\nAUTH a b\r\n" + os.urandom(300_000)

    def work(port):
        with Redis.from_url(url_of(drill, port), protocol=protocol) as own:
            assert own.pipeline().set(key, value).get(key).execute() == [True, value]
            with pytest.raises(AuthenticationError, match="it was given"):
                own.auth("first", naming.user(live))
        with (
            Redis.from_url(url_of(live, port), protocol=protocol) as other,
            pytest.raises(AuthenticationError, match="it was given"),
        ):
            other.ping()

    through(drill, work)


def test_redis_examines_every_form_of_a_login(client, redis, through):
    live, drill = live_and_drill(client, "redis", redis.url)
    own, other = (f"{naming.user(each)} first" for each in (drill, live))

    def answer(line):
        return through(drill, lambda port: exchange(port, f"{line}\r\n".encode()))

    assert answer(f"auth {own}") == b"+OK\r\n"
    for line in (
        f'"auth" {other}',
        f"AUTH {OPERATOR_PASSWORD}",
        f"HELLO 2 AUTH {own} AUTH {other}",
        f"HELLO 2 auth\0 {other}",
    ):
        assert b"it was given" in answer(line)
    assert answer("*1\r\n$-1") == answer("*x\r\n$4\r\nPING") == b""
