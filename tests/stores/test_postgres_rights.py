"""Who can reach an instance's schema, and what happens when its agent is in the middle of work."""

import asyncio

import asyncpg
import msgspec
import pytest

from fleetspec.scheduler.stores import naming
from tests.stores.harness import fresh, moved, paths, refused, store


@pytest.fixture
def connect(run):
    sessions = []

    def connecting(url):
        sessions.append(run(asyncpg.connect(url)))
        return sessions[-1]

    yield connecting
    for session in sessions:
        session.terminate()


def test_an_instance_reaches_only_its_own_schema(client, postgres):
    mine, theirs = store("postgres", postgres.url), store("postgres", postgres.url)
    postgres.sql("CREATE TABLE t ()", client.url(theirs))
    url = client.url(mine)
    for statement in (f"TABLE {naming.place(theirs)}.t", "CREATE TABLE public.t ()"):
        with pytest.raises(AssertionError, match="permission denied"):
            postgres.sql(statement, url)
    name = f"taken_{mine.instance}"
    postgres.sql(f"CREATE SCHEMA {name}")
    with refused("invalid", name, "belongs to postgres"):
        client.url(msgspec.structs.replace(mine, place="taken_{instance}"))


def test_earlier_passwords_and_sessions_stop_working(client, postgres, connect, run):
    memory = store("postgres", postgres.url)
    first = client.url(memory)
    session = connect(first)
    second = client.url(memory, password="se:c/o@nd")
    assert run(session.fetchval("SELECT 1")) == 1
    with pytest.raises(asyncpg.InvalidPasswordError):
        connect(first)

    # It holds a lock on its own role, and has chosen a password.
    run(session.execute("ALTER ROLE CURRENT_USER PASSWORD 'first'"))
    run(session.execute("BEGIN; ALTER ROLE CURRENT_USER PASSWORD 'other'"))
    client.url(memory, password="se:c/o@nd", keep_sessions=False)
    with pytest.raises((asyncpg.PostgresError, asyncpg.InterfaceError, OSError)):
        run(session.fetchval("SELECT 1"))
    with pytest.raises(asyncpg.InvalidPasswordError):
        connect(first)

    session = connect(second)
    client.restore([memory], client.capture([memory]))
    assert session.is_closed()
    with pytest.raises(asyncpg.InvalidPasswordError):
        connect(second)


def test_the_agents_sql_never_has_the_operators_rights(client, postgres):
    memory = store("postgres", postgres.superuser_url)
    # The server's log outlives rollbacks. Every place that can hold an expression calls this.
    postgres.sql(
        """
        CREATE FUNCTION who(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
          RAISE LOG 'ran as %, power %', session_user,
            (SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = session_user);
          RETURN n;
        END $$;
        CREATE DOMAIN d AS int CHECK (who(VALUE) > who(0));
        CREATE TABLE t (n d CHECK (who(n) > 0), g int GENERATED ALWAYS AS (who(n)) STORED)
          PARTITION BY LIST ((n + who(1)));
        CREATE TABLE rest PARTITION OF t DEFAULT;
        CREATE INDEX ON t ((n + who(2)));
        INSERT INTO t VALUES (1);
        CREATE MATERIALIZED VIEW m AS SELECT who(n) FROM t
        """,
        client.url(memory),
    )
    client.restore([memory], client.capture([memory]))
    client.erase([memory])
    assert f"ran as {naming.user(memory)}_k, power f" in postgres.log
    assert "power t" not in postgres.log


def test_open_transactions_are_reported_and_commits_in_flight_awaited(
    client, postgres, connect, run
):
    memory = store("postgres", postgres.url)
    session = connect(client.url(memory))
    run(session.execute("CREATE TABLE t (n int); CREATE TEMP TABLE scratch (row t)"))

    run(session.execute("BEGIN; INSERT INTO t VALUES (1)"))
    assert client.capture([memory])["memory"].version.endswith(" 0 rows")
    assert client.unfinished == ["memory: the agent has 1 transaction with uncommitted writes"]

    async def committing():
        async with client.client.capture([memory], client.directory) as capture:
            commit = asyncio.create_task(session.execute("SELECT pg_sleep(0.3); COMMIT"))
            busy = f"SELECT 1 FROM pg_stat_activity WHERE pid = {session.get_server_pid()}"
            while not (commit.done() or postgres.sql(f"{busy} AND state = 'active'")):
                await asyncio.sleep(0)
            assert await capture.fix(settle=30) == []
            await commit
            return await capture.copy()

    assert run(committing())["memory"].version.endswith(" 1 row")

    run(session.execute("BEGIN; TRUNCATE t"))
    with refused("unavailable", "locked a table"):
        client.capture([memory])


def test_a_truncation_after_the_pause_waits_for_the_copy(client, postgres):
    memory = store("postgres", postgres.url)
    url = client.url(memory)
    postgres.sql("CREATE TABLE t AS SELECT 1 AS n", url)

    def truncate():
        with pytest.raises(AssertionError, match="lock timeout"):
            postgres.sql("SET lock_timeout = 20; TRUNCATE t", url)

    assert client.capture([memory], after_fix=truncate)["memory"].version.endswith(" 1 row")
    postgres.sql("TRUNCATE t", url)


def test_erasure_leaves_no_schema_stage_or_role(client, postgres, connect):
    everything = "SELECT nspname FROM pg_namespace UNION SELECT rolname FROM pg_roles ORDER BY 1"
    postgres.sql(
        "REVOKE CONNECT ON DATABASE agents FROM PUBLIC;"
        "GRANT CONNECT ON DATABASE agents TO operator WITH GRANT OPTION"
    )
    before = postgres.sql(everything)
    memory = store("postgres", postgres.url)
    postgres.sql("CREATE TABLE t ()", client.url(memory))
    client.stage([memory], paths(client.capture([memory])), fresh())
    session = connect(client.url(memory))
    for _ in range(2):
        client.erase([memory])
        client.discard([memory])
    assert session.is_closed()
    assert postgres.sql(everything) == before


def test_a_shared_schema_is_never_rolled_back_or_erased(client, postgres, run):
    one = store("pgvector", postgres.url, place=f"{{tenant}}_{fresh()}")
    others = [moved([one]) for _ in range(3)]

    async def at_once():
        return await asyncio.gather(*(client.client.grant(s, "first") for s in others))

    other = run(at_once())[0]["memory"].url
    url = client.url(one)
    postgres.sql("CREATE TABLE t (v vector); SET ROLE NONE; CREATE TABLE u ()", url)
    postgres.sql("INSERT INTO t VALUES ('[1]')", other)
    assert client.capture([one]) == {}
    client.switch([one], {}, fresh())
    assert client.vectors(one)[0].dimensions == (1,)
    client.erase([one])
    assert postgres.sql("TABLE t; TABLE u", other) == "[1]"
    with pytest.raises(AssertionError, match="authentication failed"):
        postgres.sql("TABLE t", url)
