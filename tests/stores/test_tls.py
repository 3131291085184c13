"""Each kind of store over TLS: refused until the host trusts its authority, and then used."""

import os
import shutil

import pytest
from mcp.server import MCPServer

from fleetspec.scheduler.stores import mcp
from fleetspec.scheduler.stores.client import Stores
from tests.stores.harness import Blocking, refused, store
from tests.support.stores import Postgres, Redis, serving
from tests.support.tls import Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def test_redis(run, client, authority, tmp_path, monkeypatch):
    with Redis() as server, authority.fronting(server.url) as url:
        memory = store("redis", url)
        with refused("unavailable", "does not trust its certificate"):
            client.url(memory)
        authority.install(monkeypatch)
        restarted = Blocking(run, Stores(), tmp_path)
        try:
            assert restarted.url(memory).startswith("rediss://")
            restarted.restore([memory], restarted.capture([memory]))
        finally:
            restarted.close()


def test_postgres(client, authority, tmp_path, monkeypatch):
    with Postgres() as server:
        for source, name in ((authority.certificate, "server.crt"), (authority.key, "server.key")):
            path = shutil.copy(source, server.directory / "data" / name)
            os.chown(path, server.directory.stat().st_uid, -1)
            os.chmod(path, 0o600)
        server.sql("ALTER SYSTEM SET ssl = on")
        (server.directory / "data/pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
        server.kill()
        server.start()
        (tmp_path / "other").mkdir()
        checked = f"{server.url}?sslmode=verify-full&sslrootcert="
        with refused("unavailable", "certificate is refused", "`sslrootcert`"):
            client.url(store("postgres", f"{checked}{Authority(tmp_path / 'other').certificate}"))
        with refused("invalid", "file that this host lacks"):
            client.url(store("postgres", f"{checked}system"))
        for parameter in ("channel_binding", "connect_timeout"):
            with refused("invalid", parameter, "take it out"):
                client.url(store("postgres", f"{server.url}?sslmode=require&{parameter}=1"))
        memory = store("postgres", f"{checked}{authority.certificate}")
        monkeypatch.setenv("PGSSLROOTCERT", str(authority.certificate))
        guest = client.url(memory)
        server.sql("CREATE TABLE facts AS SELECT 'kept' AS fact", guest)
        captures = client.capture([memory])
        server.sql("DELETE FROM facts", guest)
        client.restore([memory], captures)
        assert server.sql("TABLE facts", client.url(memory)) == "kept"


def test_mcp(run, authority, monkeypatch):
    server = MCPServer("crm", log_level="CRITICAL")
    server.add_tool(lambda: "", "search")
    with serving(server.streamable_http_app()) as plain, authority.fronting(plain) as url:
        with refused("unavailable", "does not trust its certificate"):
            run(mcp.list_tools("tools", url, {}, seconds=60))
        authority.install(monkeypatch)
        assert list(run(mcp.list_tools("tools", url, {}, seconds=60)).digests) == ["search"]
