"""Real servers that are set up to behave like Supabase, Neon, Aurora and ElastiCache."""

import socket
import subprocess

import pytest
from redis import Redis as RedisClient

from fleetspec.scheduler.stores import naming
from tests.stores import managed
from tests.stores.harness import fresh, moved, paths, refused, store
from tests.stores.test_tls import as_in_a_guest
from tests.stores.test_unsafe_servers import assert_passes, assert_refused
from tests.support import frameworks
from tests.support.stores import OPERATOR_PASSWORD, Postgres
from tests.support.tls import Authority

CLIENTS = """
import asyncio, sys
import asyncpg, psycopg, sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

url, asyncpg_url, query = sys.argv[1:]

async def with_asyncpg():
    return await (await asyncpg.connect(url)).fetchval(query)

async def with_sqlalchemy_and_asyncpg():
    async with create_async_engine(asyncpg_url).connect() as connection:
        return await connection.scalar(sqlalchemy.text(query))

def with_sqlalchemy_and_psycopg():
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    return engine.connect().scalar(sqlalchemy.text(query))

for client in (
    lambda: asyncio.run(with_asyncpg()),
    lambda: asyncio.run(with_sqlalchemy_and_asyncpg()),
    lambda: psycopg.connect(url).execute(query).fetchone()[0],
    with_sqlalchemy_and_psycopg,
):
    try:
        print(client())
    except Exception as error:
        print(repr(error))
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def server(authority):
    """Its extensions are in a schema that the operator owns and that PUBLIC may not use."""
    with Postgres() as server:
        server.reconfigure("host all all all scram-sha-256", authority=authority)
        server.sql(
            "CREATE SCHEMA extensions AUTHORIZATION operator;"
            "ALTER EXTENSION vector SET SCHEMA extensions"
        )
        yield server


def assert_restores(client, server, memory):
    """The agent connects to the server directly."""
    direct = store(memory.type, server.url, instance=memory.instance)

    def sql(statement):
        client.url(memory)
        return server.sql(statement, naming.access(direct, "first").url)

    sql("CREATE TABLE facts AS SELECT 'kept' AS fact")
    captures = client.capture([memory])
    sql("DELETE FROM facts")
    client.restore([memory], captures)
    assert sql("TABLE facts") == "kept"
    client.erase([memory])
    assert memory.instance not in server.sql(r"\du")
    return captures["memory"]


def test_no_statement_names_a_role_by_a_keyword(client, postgres, authority):
    with managed.proxied(postgres, authority, managed.supabase) as url:
        assert_restores(client, postgres, store("postgres", url))
        shared = store("postgres", url, place=f"shared_{fresh()}")
        client.url(shared)
        client.erase([shared])


def test_a_server_that_refuses_hashes_gets_the_password_only_over_verified_tls(
    client, postgres, authority
):
    statements = []

    def neon(statement):
        statements.append(statement)
        return managed.neon(statement)

    with managed.proxied(postgres, authority, neon) as url:
        for mode in ("disable", "prefer"):
            with refused("invalid", "plaintext", "sslmode=verify-full"):
                client.url(store("postgres", f"{url}&sslmode={mode}"))
        assert b"'first'" not in b"".join(statements)
        assert_restores(client, postgres, store("postgres", url))


def test_a_server_that_takes_hashes_never_gets_the_password(client, postgres, authority):
    statements = []
    with managed.proxied(postgres, authority, lambda s: statements.append(s) or s) as url:
        client.url(store("postgres", url))
    assert b"PASSWORD 'SCRAM" in b"".join(statements) and b"'first'" not in b"".join(statements)


def test_a_capture_does_without_the_wal_position(client, server):
    assert " at 0/" in assert_restores(client, server, store("postgres", server.url)).version
    server.sql("REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    try:
        version = assert_restores(client, server, store("postgres", server.url)).version
    finally:
        server.sql("GRANT EXECUTE ON FUNCTION pg_current_wal_lsn TO PUBLIC")
    assert version.startswith("PostgreSQL ") and " at " not in version


def test_extensions_in_their_own_schema_are_usable_and_restored(client, server):
    index = store("pgvector", server.url)
    server.sql(
        """
        CREATE FUNCTION size(v vector) RETURNS int IMMUTABLE LANGUAGE sql
          AS 'SELECT vector_dims(v)';
        CREATE TABLE notes (v vector(2) CHECK (size(v) = 2));
        CREATE INDEX ON notes USING hnsw (v vector_cosine_ops);
        INSERT INTO notes VALUES ('[1,2]')
        """,
        client.url(index),
    )
    (fork,), captures = moved([index]), client.capture([index])
    client.switch([fork], paths(captures), fresh())
    assert server.sql("SELECT v <-> '[1,3]' FROM notes", client.url(fork)) == "1"
    assert client.vectors(fork)[0].metrics == ("cosine",)
    client.erase([fork])
    assert fork.instance not in server.sql(r"\dn+")
    shared = store("pgvector", server.url, place=f"shared_{fresh()}")
    assert server.sql("SELECT '[1]'::vector", client.url(shared)) == "[1]"


def test_other_schemas_of_extensions_must_be_usable_and_not_writable(client, server):
    index = store("pgvector", server.url)
    server.sql("CREATE SCHEMA addons AUTHORIZATION operator")
    server.sql("ALTER EXTENSION vector SET SCHEMA addons")
    try:
        with refused("failed", 'GRANT USAGE ON SCHEMA "addons" TO PUBLIC'):
            client.url(index)
        server.sql("GRANT USAGE ON SCHEMA addons TO PUBLIC")
        assert server.sql("SELECT '[1]'::vector", client.url(index)) == "[1]"
        server.sql("GRANT CREATE ON SCHEMA addons TO PUBLIC")
        assert "addons" not in client.url(index)
    finally:
        server.sql("ALTER EXTENSION vector SET SCHEMA extensions; DROP SCHEMA addons")


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=require",
        "connect_timeout=10",
        "connect_timeout=0&keepalives=1&keepalives_idle=30&gssencmode=disable&sslsni=1",
        "channel_binding=prefer&ssl_min_protocol_version=TLSv1.2&application_name=mine",
    ],
)
def test_libpq_parameters_are_accepted(client, server, authority, query):
    url = server.url.replace("sslmode=disable", f"sslrootcert={authority.certificate}&{query}")
    assert_passes(url)
    assert_restores(client, server, store("postgres", url))


@pytest.mark.parametrize(
    "parameter", ["channel_binding=require", "gssencmode=require", "connect_timeout=soon"]
)
def test_a_parameter_that_cannot_be_honoured_is_refused_by_plan(client, server, parameter):
    url, name = f"{server.url}&{parameter}", parameter.partition("=")[0]
    assert_refused(url, name)
    with refused("invalid", name):
        client.url(store("postgres", url))


def test_connect_timeout_ends_a_connection_that_gets_no_answer(client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://a@127.0.0.1:{silent.getsockname()[1]}/a?connect_timeout=1"
        with refused("unavailable", "`connect_timeout`"):
            client.url(store("postgres", url))


def test_common_clients_reach_the_stores_schema_and_verify_the_server(
    client, server, authority, tmp_path
):
    url = server.url.replace("sslmode=disable", f"sslrootcert={authority.certificate}")
    memory = store("postgres", url)
    index = store("pgvector", url, "vector_index", instance=memory.instance, place="V {instance}")
    access = client.grant([memory, index], "p/w")["vector_index"]
    urls = [
        as_in_a_guest(access.url, index, tmp_path),
        access.asyncpg_url.replace("%252Frun%252Ffleetspec", str(tmp_path)),
    ]
    query = (
        "SELECT concat(current_schema, ssl, '[1]'::vector) FROM pg_stat_ssl"
        " WHERE pid = pg_backend_pid()"
    )

    def answers():
        return subprocess.run(
            [frameworks.python(), "-c", CLIENTS, *urls, query],
            env={"PYTHONPATH": str(frameworks.packages("postgres"))},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.splitlines()

    assert [*answers(), server.sql(query, urls[0])] == [f"V {memory.instance}t[1]"] * 5
    Authority(tmp_path).certificate.replace(tmp_path / "authorities/vector_index.pem")
    assert ["certificate verify failed" in answer for answer in answers()] == [True] * 4


def test_redis_that_forbids_creating_users_is_refused_by_plan_and_by_the_host(client, redis):
    url = redis.url.replace("//:", "//limited:")
    with RedisClient.from_url(redis.client_url) as admin:
        admin.execute_command(f"ACL SETUSER limited on >{OPERATOR_PASSWORD} ~* &* +@all")
        try:
            users = admin.acl_users()
            assert_passes(url)
            assert admin.acl_users() == users
            granted, never_granted = store("redis", url), store("redis", url)
            client.url(granted)
            admin.execute_command("ACL SETUSER limited -acl|setuser -acl|deluser")
            assert_refused(url, "ElastiCache")
            with refused("invalid", "ACL SETUSER", "ElastiCache"):
                client.url(never_granted)
            client.erase([never_granted])
            with refused("invalid", "ACL DELUSER"):
                client.erase([granted])
        finally:
            admin.acl_deluser("limited")
