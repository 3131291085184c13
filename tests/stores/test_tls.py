"""Each kind of store over TLS: refused until the host trusts its authority, and then used."""

import io
import tarfile

import pytest
from mcp.server import MCPServer

from fleetspec.scheduler.groups import authorities
from fleetspec.scheduler.stores import mcp, naming
from fleetspec.scheduler.stores.client import Stores
from tests.stores.harness import Blocking, refused, store
from tests.support.stores import Postgres, Redis, serving
from tests.support.tls import Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def test_redis(run, client, authority, tmp_path, monkeypatch):
    with Redis() as server, authority.fronting(server.client_url) as url:
        memory = store("redis", url)
        with refused("unavailable", "does not trust its certificate"):
            client.url(memory)
        assert client.url(store("redis", f"{url}?sslmode=prefer")).startswith("rediss://")
        with refused("invalid", "in the clear"):
            client.url(store("redis", server.client_url))
        authority.install(monkeypatch)
        restarted = Blocking(run, Stores(), tmp_path)
        try:
            assert restarted.url(memory).startswith("rediss://")
            restarted.restore([memory], restarted.capture([memory]))
        finally:
            restarted.close()


@pytest.mark.parametrize("query", ["", "?sslmode=require", "?sslmode=allow"])
def test_postgres_without_tls_is_refused_unless_the_url_allows_it(client, postgres, query):
    bare = postgres.url.partition("?")[0]
    with refused("invalid", "offers no TLS", "sslmode=disable"):
        client.url(store("postgres", bare + query))
    assert postgres.sql("SELECT 1", client.url(store("postgres", f"{bare}?sslmode=prefer"))) == "1"


def as_in_a_guest(url, memory, directory):
    """Unpacks the authorities that the guest would be given, and points its URL at them."""
    _, packed = authorities.tree([memory])
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(directory / naming.AUTHORITIES, filter="data")
    return url.replace("%2Frun%2Ffleetspec", str(directory))


def test_postgres(run, client, authority, tmp_path, monkeypatch):
    with Postgres() as server:
        server.reconfigure("hostssl all all all scram-sha-256", authority=authority)
        bare = server.url.partition("?")[0]
        (tmp_path / "other").mkdir()
        other = Authority(tmp_path / "other").certificate
        misnamed = f"{bare.replace('127.0.0.1', 'localhost')}?sslrootcert={authority.certificate}"
        for url in (bare, f"{bare}?sslmode=require", f"{bare}?sslrootcert={other}", misnamed):
            for suffix in ("", "?&"["?" in url] + "ssl_min_protocol_version=TLSv1.2"):
                with refused("unavailable", "certificate is refused", "`sslrootcert`"):
                    client.url(store("postgres", url + suffix))
        with refused("invalid", "cannot read the file"):
            client.url(store("postgres", f"{bare}?sslrootcert={tmp_path}/missing"))
        both = tmp_path / "with-key.pem"
        both.write_bytes(authority.key.read_bytes() + authority.certificate.read_bytes())
        with refused("invalid", "pgbouncer", "take it out"):
            client.url(store("postgres", f"{bare}?sslrootcert={both}&pgbouncer=true"))

        memory = store("postgres", f"{bare}?sslrootcert={both}")
        guest = as_in_a_guest(client.url(memory), memory, tmp_path)
        given = (tmp_path / "authorities/memory.pem").read_bytes()
        assert given == authority.certificate.read_bytes()
        server.sql("CREATE TABLE facts AS SELECT 'kept' AS fact", guest)
        captures = client.capture([memory])
        server.sql("DELETE FROM facts", guest)
        client.restore([memory], captures)
        client.url(memory)
        assert server.sql("TABLE facts", guest) == "kept"

        authority.install(monkeypatch)
        restarted, memory = Blocking(run, Stores(), tmp_path), store("postgres", bare)
        try:
            for suffix in ("", "&ssl_min_protocol_version=TLSv1.2"):
                restarted.url(store("postgres", f"{bare}?sslrootcert=system{suffix}"))
            guest = as_in_a_guest(restarted.url(memory), memory, tmp_path)
        finally:
            restarted.close()
        assert "sslmode=verify-full" in guest and server.sql("SELECT 1", guest) == "1"


def test_mcp(run, authority, monkeypatch):
    server = MCPServer("crm", log_level="CRITICAL")
    server.add_tool(lambda: "", "search")
    with serving(server.streamable_http_app()) as plain, authority.fronting(plain) as url:
        with refused("unavailable", "does not trust its certificate"):
            run(mcp.list_tools("tools", url, {}, seconds=60))
        authority.install(monkeypatch)
        assert list(run(mcp.list_tools("tools", url, {}, seconds=60)).digests) == ["search"]
