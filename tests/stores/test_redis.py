"""Each test runs on Redis and on Valkey."""

import time

import pytest
from redis import AuthenticationError, Redis, ResponseError
from redis import ConnectionError as Disconnected
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from fleetspec.scheduler.stores import naming
from tests.stores.harness import fresh, moved, paths, prints, refused, store
from tests.support.stores import OPERATOR_PASSWORD
from tests.support.waiting import eventually


def connect(url):
    return Redis.from_url(url, protocol=2, retry=Retry(NoBackoff(), 0))


def agent(client, memory, **options):
    return connect(client.url(memory, **options)), naming.place(memory)


def test_every_type_comes_back_in_place_and_in_a_fork(client, redis):
    memory = store("redis", redis.url, place="[a-z]*?\\é{instance}:")
    guest, p = agent(client, memory)
    binary = b"\xff\x00 \r\n"
    guest.set(p.encode() + binary, binary)
    guest.set(p, "the prefix itself")
    guest.hset(f"{p}hash", mapping={n: n * n for n in range(600)})
    guest.sadd(f"{p}set", *map(str, range(600)), "x")
    guest.zadd(f"{p}ranked", {"a": 0.1, "b": float("inf")})
    guest.rpush(f"{p}list", "b", "a")
    guest.xadd(f"{p}stream", {"k": binary})
    guest.xgroup_create(f"{p}stream", "readers")
    guest.mset({f"{p}many:{n}": n for n in range(1200)})
    captures = client.capture([memory])
    assert captures["memory"].version.endswith(": 1,207 keys")

    guest.lpush(f"{p}list", "later")
    guest.set(f"{p}later", 1)
    assert client.fingerprints([memory]) != prints(captures)
    for target in (memory, *moved([memory])):
        client.restore([target], captures)
        guest, p = agent(client, target)
        assert guest.get(p.encode() + binary) == binary
        assert guest.lrange(f"{p}list", 0, -1) == [b"b", b"a"]
        assert guest.xreadgroup("readers", "me", {f"{p}stream": ">"}) == []
        assert not guest.exists(f"{p}later")


def test_expiries_keep_their_dates_and_never_upset_the_fingerprint(client, redis):
    memory = store("redis", redis.url)
    guest, p = agent(client, memory)
    guest.set(f"{p}long", 1, ex=9999)
    guest.set(f"{p}endless", 1, pxat=2**63 - 1)
    date = guest.pexpiretime(f"{p}long")
    for key in ("mixed", "fleeting"):
        guest.hset(p + key, "brief", 1)
    guest.hset(f"{p}mixed", "lasting", 1)
    soon = int(time.time() * 1000) + 700
    guest.set(f"{p}brief", 1, pxat=soon)
    for key in ("mixed", "fleeting"):
        guest.hpexpireat(p + key, soon, "brief")
    captures = client.capture([memory])
    eventually(lambda: not guest.exists(f"{p}brief"))

    client.restore([memory], captures)
    guest, _ = agent(client, memory)
    assert guest.pexpiretime(f"{p}long") == date
    assert guest.hgetall(f"{p}mixed") == {b"lasting": b"1"}
    assert guest.get(f"{p}brief") is guest.hget(f"{p}fleeting", "brief") is None


def test_a_user_reaches_only_its_prefix(client, redis):
    memory = store("redis", redis.url.replace("/0?", "/3?"), place="*{instance}:")
    guest, p = agent(client, memory)
    assert guest.eval("return redis.call('INCR', KEYS[1])", 1, f"{p}n") == 1
    assert connect(memory.url.partition("?")[0]).get(f"{p}n") == b"1"
    for command in (
        f"GET other{p}n",
        *("FLUSHALL", "FLUSHDB", "KEYS *", "SCAN 0", "RANDOMKEY", "SELECT 0", "SWAPDB 0 3"),
        *(f"COPY {p}n {p}m DB 0", f"MOVE {p}n 0", f"RENAME {p}n other", "PUBLISH other x"),
        *("ACL LIST", "CONFIG GET *", "CLIENT LIST", "CLIENT TRACKING ON BCAST", "SCRIPT FLUSH"),
    ):
        with pytest.raises(NoPermissionError):
            guest.execute_command(*command.split())
    with pytest.raises(ResponseError, match=r"(?i)permission|access"):
        guest.eval("return redis.call('GET', 'other')", 0)


def test_earlier_passwords_and_sessions_stop_working(client, redis):
    memory = store("redis", redis.url)
    first, _ = agent(client, memory)
    session = first.client_id()
    second, _ = agent(client, memory, password="second")
    assert first.client_id() == session
    client.url(memory, password="second", keep_sessions=False)
    assert second.ping()
    client_ids = [int(each["id"]) for each in connect(redis.client_url).client_list()]
    assert session not in client_ids
    client.restore([memory], client.capture([memory]))
    for guest in (first, second):
        with pytest.raises((AuthenticationError, Disconnected)):
            guest.ping()


def test_a_server_that_lets_anyone_in_is_refused(client, redis):
    operator = connect(redis.client_url)
    operator.execute_command("ACL SETUSER default nopass")
    try:
        with refused("invalid", "needs no password"):
            client.url(store("redis", f"redis://127.0.0.1:{redis.port}?sslmode=disable"))
    finally:
        operator.execute_command(f"ACL SETUSER default >{OPERATOR_PASSWORD}")


def test_an_open_multi_is_reported(client, redis):
    memory = store("redis", redis.url)
    guest, _ = agent(client, memory)
    guest.ping()
    client.capture([memory])
    assert client.unfinished == []
    guest.execute_command("MULTI")
    client.capture([memory])
    assert client.unfinished == ["memory: the agent has a MULTI without its EXEC"]


def test_a_stage_that_lost_a_key_is_not_switched(client, redis):
    memory = store("redis", redis.url)
    guest, p = agent(client, memory)
    guest.mset({f"{p}a": 1, f"{p}evicted": 1})
    captures, token, operator = client.capture([memory]), fresh(), connect(redis.client_url)
    guest.set(f"{p}a", 2)
    client.stage([memory], paths(captures), token)
    operator.delete(*operator.keys(f"{naming.STAGING}*evicted"))
    with refused("unavailable", "evicted"):
        client.switch([memory], paths(captures), token)
    assert operator.get(f"{p}a") == b"2"
    client.switch([memory], paths(captures), token)
    assert client.fingerprints([memory]) == prints(captures)


def test_erasure_takes_private_keys_and_leaves_shared_ones(client, redis):
    operator = connect(redis.client_url)
    before = set(operator.keys()), set(operator.acl_users())
    own = store("redis", redis.url)
    shared = store("redis", redis.url, "common", instance=own.instance, place="{tenant}:")
    for each in (own, shared):
        guest, p = agent(client, each)
        guest.set(f"{p}k", 1)
    captures = client.capture([own, shared])
    assert list(captures) == ["memory"]
    client.restore([own, shared], captures)
    client.stage([own], paths(captures), fresh())
    client.erase([own, shared])
    assert set(operator.keys()) - before[0] == {b"acme:k"}
    assert set(operator.acl_users()) == before[1]


def test_a_diff_shows_keys(client, redis):
    memory = store("redis", redis.url)
    guest, p = agent(client, memory)
    guest.mset({f"{p}same": 1, f"{p}gone": 1, f"{p}sky": "blue"})
    before = client.capture([memory])
    guest.delete(f"{p}gone")
    guest.set(f"{p}sky", "green")
    guest.rpush(f"{p}chat", *range(10))
    assert client.lines(memory, before, client.capture([memory])) == [
        "keys: 1 added, 1 removed, 1 changed",
        "+ key chat: list=(2 more) 2 3 4 5 6 7 8 9",
        "~ key sky: string=blue -> green",
        "- key gone: string=1",
    ]
