"""An instance's whole life through the API, from a host that does not own it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import api, control
from fleetspec.scheduler.applications import lists
from fleetspec.scheduler.controllers import expiry
from fleetspec.scheduler.system import failpoints
from tests.support.live_fleet import token
from tests.support.shop import create, document, keys_on
from tests.support.waiting import eventually

ASYNC = {"Prefer": "respond-async"}


def notes(fleet, path, note=None):
    return fleet.ok("POST", f"{path}/-/", note and note.encode())["notes"]


def every_page(fleet, query="", **options):
    pages = [fleet.ok("GET", f"/instances?{query}", **options)]
    while pages[-1]["next"]:
        pages.append(fleet.ok("GET", f"/instances?{query}&cursor={pages[-1]['next']}", **options))
    return pages


def listed(fleet, query="", **options):
    pages = every_page(fleet, query, **options)
    return [(each["agent"], each["key"]) for page in pages for each in page["instances"]]


def test_create_talk_checkpoint_fork_restore_and_erase(fleet):
    path = create(fleet, labels={"plan": "trial"})
    made = fleet.ok("GET", path)
    assert (made["state"], made["labels"]) == ("awake", {"plan": "trial"})
    assert fleet.owner(made["id"]).name == "beta"
    assert fleet.ok("POST", f"/v1/agents/sales/notes/{made['key']}/-/", b"one")["id"] == made["id"]
    saved = fleet.ask("POST", f"{path}/checkpoints", {"name": "clean"})
    assert (saved.status, saved.body["pinned"]) == (201, True)
    fork = fleet.ok("POST", f"{path}/fork")
    assert (fork["forked_from"], fork["labels"]) == (made["id"], made["labels"])
    assert notes(fleet, f"/instances/{fork['id']}", "two") == ["one", "two"]
    assert notes(fleet, path, "three") == ["one", "three"]
    assert fleet.ok("POST", f"{path}/sleep")["state"] == "asleep"
    undo = fleet.ok("POST", f"{path}/restore", {"checkpoint": "clean"})["undo"]
    assert notes(fleet, path) == ["one"]
    fleet.ok("POST", f"{path}/restore", {"checkpoint": undo})
    assert notes(fleet, path) == ["one", "three"]
    used = fleet.ok("GET", f"{path}/usage")
    assert used["awake_seconds"] > 0 and used["wakes"] >= 2
    assert fleet.ok("GET", "/usage")["instances"] == 2

    first = fleet.ok("GET", f"{path}/checkpoints?limit=1")
    rest = fleet.ok("GET", f"{path}/checkpoints?cursor={first['next']}")["checkpoints"]
    assert [each["reason"] for each in first["checkpoints"] + rest][:2] == ["asked", "fork"]
    assert fleet.ask("DELETE", f"{path}/checkpoints/{undo}").body["error"] == "conflict"
    fleet.ok("DELETE", f"{path}/checkpoints/clean")
    assert fleet.ask("POST", f"{path}/restore", {"checkpoint": "clean"}).status == 404

    assert fleet.ask("DELETE", path).status == 204
    assert [fleet.ask("GET", each).status for each in (path, f"/instances/{fork['id']}")] == [
        404
    ] * 2
    events = fleet.hosts["beta"].call(control.AUDIT, action="erase")
    assert {each.actor for each in events} == {"client:web"}


def test_a_list_spans_hosts_in_order_and_names_a_missing_one(fleet, monkeypatch):
    keys = {name: keys_on(fleet, name, 3) for name in fleet.hosts}
    for key in keys["alpha"] + keys["beta"]:
        labels = {"odd": str(int(key[-1]) % 2)}
        fleet.ok("POST", "/instances", {"agent": "notes", "key": key, "labels": labels})
    fleet.ok("POST", "/instances", {"agent": "clerk", "key": "2"})
    users = [("notes", key) for key in sorted(keys["alpha"] + keys["beta"])]
    everything = [("clerk", "1"), ("clerk", "2"), *users]
    monkeypatch.setattr(lists, "MOST_EXAMINED", 3)
    for limit in (1, 2, 100):
        assert listed(fleet, f"limit={limit}") == everything
        assert listed(fleet, f"limit={limit}&label=odd=1") == [
            u for u in users if int(u[1][-1]) % 2
        ]
    assert listed(fleet, "state=new") == [("clerk", "1")]
    assert listed(fleet, f"agent=notes&key={keys['beta'][1]}") == [("notes", keys["beta"][1])]
    assert listed(fleet, by="KIOSK") == []

    elsewhere = fleet.ok("GET", f"/instances?key={keys['beta'][0]}")["instances"][0]["id"]
    fleet.hosts["beta"].stop_worker()
    fleet.hosts["beta"].close_ports()
    (page,) = every_page(fleet, "agent=notes&key=" + keys["alpha"][0])
    assert (len(page["instances"]), page["missing_hosts"]) == (1, ["beta"])
    assert fleet.ok("GET", "/usage")["missing_hosts"] == ["beta"]
    assert fleet.ask("GET", f"/instances/{elsewhere}").status == 503
    assert fleet.ask("POST", "/instances", {"agent": "notes", "key": keys["beta"][0]}).status == 503
    own, key = f"/instances/{page['instances'][0]['id']}", {"Idempotency-Key": "erase"}
    assert [fleet.ask("DELETE", own, headers=key).body["error"] for _ in "12"] == ["incomplete"] * 2


def test_a_repeated_change_is_made_once_through_any_host_and_any_restart(fleet):
    path, beta = create(fleet), fleet.hosts["beta"]

    def repeated(method, route, body=None):
        key = {"Idempotency-Key": f"{method}{route}"}
        with ThreadPoolExecutor() as pool:
            asked = [
                pool.submit(fleet.ask, method, route, body, headers=key, host=host)
                for host in fleet.hosts.values()
            ]
        beta.restart()
        replies = [*(each.result() for each in asked), fleet.ask(method, route, body, headers=key)]
        assert replies[0].status < 300
        assert [(r.status, r.body) for r in replies] == [(replies[0].status, replies[0].body)] * 3

    repeated("POST", f"{path}/checkpoints")
    repeated("POST", f"{path}/fork")
    repeated("POST", "/instances", {"agent": "box"})
    assert [agent for agent, _ in listed(fleet)] == ["box", "clerk", "clerk", "notes", "notes"]
    assert len(fleet.ok("GET", f"{path}/checkpoints")["checkpoints"]) == 2
    other = fleet.ask("POST", f"{path}/sleep", headers={"Idempotency-Key": f"POST{path}/fork"})
    assert (other.status, "another request" in other.body["message"]) == (409, True)
    key = fleet.ok("GET", path)["key"].encode()
    repeated("DELETE", path)
    assert not any(key in file.read_bytes() for file in beta.storage.glob("state.db*"))


def test_a_fork_that_a_crash_interrupted_is_not_made_again(single, monkeypatch):
    path, key, reached = create(single), {"Idempotency-Key": "once"}, []

    def halt(step):
        if step == "fork.started" and not reached:
            reached.append(step)
            single.host.listeners.ingress.close()
            single.host.loop.stop()

    monkeypatch.setattr(failpoints, "handlers", [halt])
    assert single.ask("POST", f"{path}/fork", headers=key).body["error"] == "restarting"
    single.host.loop.thread.join()
    single.remains.append(single.host.scheduler)
    single.host.start()
    assert (
        "may have had its effect" in single.ask("POST", f"{path}/fork", headers=key).body["message"]
    )
    assert single.ask("POST", f"{path}/fork").status == 201


def test_a_caller_need_not_wait_and_gets_the_result_by_asking_again(single):
    begun = single.ask("POST", "/instances", {"agent": "box"}, headers=ASYNC)
    path, key = f"/instances/{begun.body['id']}", {"Idempotency-Key": "later"}
    assert (begun.status, begun.body["state"]) == (202, "new")
    eventually(lambda: single.ok("GET", path)["state"] == "awake")
    assert single.ask("POST", f"{path}/fork", headers=key | ASYNC).status == 202
    assert single.ok("POST", f"{path}/fork", headers=key)["forked_from"] == begun.body["id"]
    assert len(listed(single, "agent=box")) == 2


def test_an_application_chooses_within_the_spec(single):
    wanted = {"agent": "box", "key": "k", "image": "next", "size": "large", "env": {"OWN": "$(x)"}}
    assert single.ask("GET", "/v1/agents/sales/box/k/-/").status == 404
    made = single.ask("POST", "/instances", wanted)
    path = f"/instances/{made.body['id']}"
    assert (made.status, single.ask("POST", "/instances", wanted).status) == (201, 200)
    assert single.ask("POST", "/instances", {"agent": "box", "key": "k"}).status == 409

    def running(instance):
        machine, row = single.host.machine(instance), single.host.loop.do(read(instance))
        return machine.guest.image, machine.memory_bytes >> 20, row.boot.env

    async def read(instance):
        return single.host.manager.database.instance(instance)

    chosen = ("next", 512, {"MODE": "a", "OWN": "$(x)"})
    assert running(made.body["id"]) == running(single.ok("POST", f"{path}/fork")["id"]) == chosen
    assert notes(single, path, "kept") == ["kept"]
    spec = document(hosts=("alpha",))
    spec["tenants"]["sales"]["agents"]["box"]["on_demand"] = {"max": 6}
    single.apply(spec)
    assert notes(single, path) == ["kept"]
    assert running(made.body["id"]) == ("web", 256, chosen[2])


BAD_CREATIONS = [
    ({"agent": "box", "image": "third"}, 400, "choose one of next, web"),
    ({"agent": "box", "size": "huge"}, 400, "choose one of large"),
    *(({"agent": "box", "env": {name: ""}}, 400, name) for name in ("MODE", "PATH", "FLEETSPEC_X")),
    ({"agent": "box", "env": {"A": "\0"}}, 400, "NUL"),
    ({"agent": "box", "env": {"A\n": ""}}, 400, "$.env"),
    ({"agent": "box", "lifetime": 3601}, 400, "max_lifetime"),
    ({"agent": "box", "key": "fork-12345678"}, 400, "fork-"),
    ({"agent": "box", "key": "é" * 129}, 400, "256 bytes"),
    ({"agent": "box", "labels": {f"l{n}": "" for n in range(33)}}, 400, "<= 32"),
    ({"agent": "box", "lables": {}}, 400, "unknown field `lables`"),
    ({"agent": "notes"}, 400, "needs a `key`"),
    ({"agent": "notes", "key": "ann", "size": "large"}, 400, "not `on_demand`"),
    ({"agent": "notes", "key": "ann", "lifetime": 5}, 400, "not `on_demand`"),
    ({"agent": "clerk", "key": "3"}, 404, "no such agent or key"),
    ({"agent": "nobody"}, 404, "no such"),
    (b'{"agent": "box", "key": "\\ud800"}', 400, "the body is not valid"),
    (b"[" * 50_000, 400, "the body is not valid"),
    (b" " * (api.MAX_BODY_BYTES + 1), 413, "65,536 bytes"),
]
BAD_QUERIES = ["limit=0", "limit=1001", "limit=x", "cursor=x", "state=gone", "sate=new", "label=x"]


def test_bad_input_is_refused_with_its_cause_and_makes_nothing(fleet):
    for body, status, words in BAD_CREATIONS:
        reply = fleet.ask("POST", "/instances", body)
        assert (reply.status, words in reply.body["message"]) == (status, True), (body, reply.body)
    for query in (*BAD_QUERIES, "agent=box&agent=notes"):
        assert fleet.ask("GET", f"/instances?{query}").status == 400, query
    assert fleet.ask("PUT", "/instances").headers["Allow"] == "GET, POST"
    assert listed(fleet) == [("clerk", "1"), ("clerk", "2")]


def test_max_holds_over_hosts_forks_and_a_rush(fleet):
    def attempt(_):
        return fleet.ask("POST", "/instances", {"agent": "box"})

    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(attempt, range(10)))
    assert sorted(reply.status for reply in replies) == [201] * 6 + [429] * 4
    path = next(f"/instances/{reply.body['id']}" for reply in replies if reply.status == 201)
    assert "on_demand.max" in fleet.ask("POST", f"{path}/fork").body["message"]
    fleet.ok("DELETE", path)
    assert [attempt(None).status for _ in "12"] == [201, 429]


def test_budgets_and_the_bounds_on_copies_hold(start, monkeypatch):
    fleet = start(document(hosts=("alpha",), budget={"instances": 5}))
    monkeypatch.setattr(api, "MAX_FAMILY", 1)
    monkeypatch.setattr(api, "MAX_ASKED_CHECKPOINTS", 1)
    path = create(fleet)
    assert [fleet.ask("POST", f"{path}/checkpoints").status for _ in "12"] == [201, 429]
    fork = fleet.ok("POST", f"{path}/fork")["id"]
    assert "1 forks" in fleet.ask("POST", f"/instances/{fork}/fork").body["message"]
    assert fleet.ask("POST", "/instances", {"agent": "box"}).status == 201
    assert "budget.instances" in fleet.ask("POST", "/instances", {"agent": "box"}).body["message"]


def test_an_instance_is_erased_at_the_end_of_its_lifetime(start, monkeypatch):
    monkeypatch.setattr(expiry, "_TICK_SECONDS", 0.05)
    fleet = start(document(hosts=("alpha",)))
    short, long = (
        f"/instances/{fleet.ok('POST', '/instances', {'agent': 'box'})['id']}" for _ in "12"
    )
    assert fleet.ok("GET", long)["expires"] == pytest.approx(time.time() + 3600, abs=60)
    assert fleet.ask("PATCH", long, {"lifetime": 3601}).status == 400
    fleet.ok("POST", f"{short}/checkpoints", {"name": "pinned"})
    assert fleet.ok("PATCH", short, {"lifetime": 1, "labels": {"a": "b"}})["labels"] == {"a": "b"}
    fleet.host.restart()
    eventually(lambda: fleet.ask("GET", short).status == 404)
    assert fleet.ask("GET", long).status == 200


def test_a_quarantine_and_protection_hold_against_applications(start):
    spec = document(hosts=("alpha",))
    spec["tenants"]["sales"]["agents"]["clerk"]["protect"] = True
    fleet = start(spec)
    clerk = fleet.ok("POST", "/instances", {"agent": "clerk", "key": "1"})["id"]
    assert "protect" in fleet.ask("DELETE", f"/instances/{clerk}").body["message"]
    path = create(fleet)
    fleet.ok("POST", f"{path}/checkpoints", {"name": "clean"})
    fleet.host.call(control.QUARANTINE, instance=f"sales/notes/{fleet.ok('GET', path)['key']}")
    attempts = [("DELETE", path), ("DELETE", f"{path}/checkpoints/clean"), ("POST", f"{path}/fork")]
    attempts += [("POST", f"{path}/wake"), ("POST", f"{path}/restore", {"checkpoint": "clean"})]
    assert [fleet.ask(*each).status for each in attempts] == [423] * 5


def test_a_start_that_fails_names_the_instance_and_its_log_says_why(single):
    single.guests.failing_images.add("web")
    failed = single.ask("POST", "/instances", {"agent": "notes", "key": "ann"})
    (instance,) = single.ok("GET", "/instances?agent=notes")["instances"]
    assert (failed.status, instance["id"] in failed.body["message"]) == (503, True)
    path, guest = f"/instances/{instance['id']}/logs", single.host.machine(instance["id"]).guest
    cursor = single.ok("GET", path)["cursor"]
    guest.log(f"my token is {token('AGENTS')}")
    assert single.ok("GET", f"{path}?cursor={cursor}")["text"] == "my token is [secret]\n"


def next_event(stream):
    fields = {}
    while "data" not in fields:
        line = stream.readline().decode().rstrip("\n")
        name, _, fields[name] = line.partition(": ")
    stream.readline()
    return fields["id"], fields["event"], json.loads(fields["data"])


def test_events_of_all_hosts_stream_and_resume_and_keep_to_their_tenant(fleet):
    with fleet.open("GET", "/events") as stream, fleet.open("GET", "/events", by="KIOSK") as narrow:
        fleet.ok("POST", "/v1/tenants/other/instances", {"agent": "notes", "key": "x"}, by="OTHER")
        path = create(fleet)
        position, kind, event = next_event(stream)
        assert (kind, f"/instances/{event['instance']}", event["agent"]) == ("wake", path, "notes")
        box = fleet.ok(
            "POST", "/instances", {"agent": "box", "key": keys_on(fleet, "beta", 1, "box")[0]}
        )
        assert next_event(narrow)[2]["instance"] == box["id"]
    fleet.ok("POST", f"{path}/sleep")
    beta = fleet.hosts["beta"]
    beta.loop.call_soon_threadsafe(beta.machine(box["id"]).die)
    with fleet.open("GET", "/events", host=beta, headers={"Last-Event-ID": position}) as stream:
        assert [next_event(stream)[1] for _ in range(3)] == ["wake", "sleep", "crash"]
        fleet.host.stop_worker()
        fleet.host.crash()
        fleet.host.close_ports()
        assert next_event(stream)[1:] == ("host", {"host": "alpha", "missing": True})
