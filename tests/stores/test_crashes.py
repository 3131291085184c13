"""A store, the worker or the scheduler dies halfway."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from redis import Redis

from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.client import Stores
from tests.stores.harness import Blocking, fresh, paths, prints, refused, store
from tests.support.waiting import eventually

WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{}'"


def unless_gone(path):
    """A thread or a process may end between being listed and being read."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def command_line(pid):
    return unless_gone(Path(f"/proc/{pid}/cmdline"))


def workers():
    tasks = Path("/proc/self/task").iterdir()
    children = [int(pid) for task in tasks for pid in unless_gone(task / "children").split()]
    return {pid for pid in children if b"stores.worker" in command_line(pid)}


def interrupted(run, work, condition, fault):
    async def interrupting():
        task = asyncio.ensure_future(work)
        await asyncio.to_thread(eventually, condition)
        fault()
        await task

    with refused("unavailable", "memory"):
        run(interrupting())


def test_postgres_or_the_worker_dies_at_each_step_of_a_restore(postgres, run, tmp_path):
    others = workers()
    client = Blocking(run, Stores(), tmp_path)
    memory = store("postgres", postgres.url)
    stores = [memory, store("pgvector", postgres.url, "index", instance=memory.instance)]
    gate, second = f"public.gate_{fresh()}", naming.place(stores[1])
    postgres.sql(f"CREATE TABLE {gate} (); GRANT SELECT ON {gate} TO PUBLIC")
    postgres.sql(
        # Loading its rows stops here while the gate has a row.
        "CREATE FUNCTION passes() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN "
        f"WHILE EXISTS (TABLE {gate}) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN true; END $$;"
        "CREATE DOMAIN d AS int CHECK (passes()); CREATE TABLE t AS SELECT 1::d AS n;"
        f"CREATE TABLE {second}.t AS SELECT 1 AS n",
        client.url(*stores),
    )
    captures, token = client.capture(stores), fresh()
    postgres.sql(f"UPDATE t SET n = 2; UPDATE {second}.t SET n = 2", client.url(*stores))
    live = client.fingerprints(stores)

    def crash():
        postgres.kill()
        postgres.start()

    def kill_worker():
        os.kill((workers() - others).pop(), signal.SIGKILL)

    def switching():
        return client.client.switch(stores, paths(captures), token)

    postgres.sql(f"INSERT INTO {gate} DEFAULT VALUES")
    for fault in (crash, kill_worker):
        interrupted(run, switching(), lambda: postgres.sql(WAITING.format("PgSleep")) != "0", fault)
        assert client.fingerprints(stores) == live
    postgres.sql(f"DELETE FROM {gate}")
    client.stage(stores, paths(captures), token)
    assert client.fingerprints(stores) == live

    # The switch renames the first schema, and then waits for the second.
    psql = [postgres.programs / "psql", "-Xq", postgres.superuser_url]
    with subprocess.Popen(psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        holder.stdin.write(f"BEGIN; GRANT USAGE ON SCHEMA {second} TO operator;\n\\echo held\n")
        holder.stdin.flush()
        holder.stdout.readline()
        waiting = WAITING.format("transactionid")
        interrupted(run, switching(), lambda: postgres.sql(waiting) != "0", crash)
    assert client.fingerprints(stores) == live

    run(switching())
    assert client.fingerprints(stores) == prints(captures)
    url = client.url(*stores)
    postgres.sql("UPDATE t SET n = 3", url)
    run(switching())  # the scheduler died before it could note the success
    assert postgres.sql("TABLE t", url) == "3"
    owned = f"SELECT count(*) FROM pg_namespace WHERE nspowner = '{naming.user(memory)}'::regrole"
    assert postgres.sql(owned) == "2"
    client.close()


def test_a_snapshot_that_died_with_its_server_gives_no_capture(client, postgres):
    memory = store("postgres", postgres.url)
    postgres.sql("CREATE TABLE t AS SELECT 1", client.url(memory))
    with refused("unavailable"):
        client.capture([memory], after_fix=postgres.kill)
    with refused("unavailable", "out of reach"):
        client.fingerprints([memory])
    postgres.start()
    assert not list(client.directory.glob("*/*"))


def test_redis_dies_during_a_stage_and_before_a_switch(client, redis, run):
    memory = store("redis", redis.url)
    operator, p = Redis.from_url(redis.client_url), naming.place(memory)
    operator.mset({f"{p}{n}": 1 for n in range(700)})
    captures, token = client.capture([memory]), fresh()
    operator.mset({f"{p}{n}": 2 for n in range(5, 705)})
    live = client.fingerprints([memory])

    def crash():
        redis.kill()
        redis.start()

    operator.client_pause(60_000, all=False)
    staging = client.client.stage([memory], paths(captures), token)
    interrupted(run, staging, lambda: operator.info("clients")["blocked_clients"], crash)
    client.stage([memory], paths(captures), token)
    crash()
    assert client.fingerprints([memory]) == live
    client.switch([memory], paths(captures), token)
    crash()
    assert client.fingerprints([memory]) == prints(captures)

    guest = Redis.from_url(client.url(memory))  # its user went with the server
    guest.set(f"{p}0", 3)
    client.switch([memory], paths(captures), token)
    assert guest.get(f"{p}0") == b"3"


def test_a_store_that_hangs_meets_the_deadline_and_holds_up_no_other(client, redis, postgres, run):
    async def both():
        hung = asyncio.create_task(client.client.erase([store("redis", redis.url)], seconds=600))
        await client.client.grant([store("postgres", postgres.url)], "first")
        assert not hung.done()
        hung.cancel()

    redis.process.send_signal(signal.SIGSTOP)
    try:
        run(both())
        postgres.process.send_signal(signal.SIGSTOP)
        for hanging in (store("redis", redis.url), store("postgres", postgres.url)):
            with refused("unavailable", "did not finish in 0.1 s"):
                client.erase([hanging], seconds=0.1)
    finally:
        for server in (redis, postgres):
            server.process.send_signal(signal.SIGCONT)


def test_the_worker_starts_on_demand_and_ends_when_idle(run, tmp_path):
    others = workers()
    client = Blocking(run, Stores(idle=0.05), tmp_path)
    assert client.fingerprints([store("redis", place="shared:")]) == {}
    assert workers() == others
    for _ in range(2):
        assert client.fingerprints([store("command", fingerprint=("echo", "{instance}"))])
        run(asyncio.to_thread(eventually, lambda: workers() == others))
    client.close()


def test_the_worker_and_its_commands_die_with_a_scheduler_that_has_no_store_library(tmp_path):
    script = """
import asyncio, sys
from fleetspec.scheduler.stores import client, mcp, records
assert not {"asyncpg", "redis"} & sys.modules.keys()
command = ("sh", "-c", 'sleep 600 & echo $PPID $! > "$0.new"; mv "$0.new" "$0"; wait', sys.argv[1], "{instance}")
store = records.Store(name="m", type="command", tenant="t", instance="i", fingerprint=command)
asyncio.run(client.Stores().fingerprints([store]))
"""  # noqa: E501
    pids = tmp_path / "pids"
    with subprocess.Popen([sys.executable, "-c", script, pids]) as scheduler:
        eventually(pids.exists)
        scheduler.kill()

    eventually(lambda: not any(map(command_line, pids.read_text().split())))
