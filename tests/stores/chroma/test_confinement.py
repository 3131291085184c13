"""What a guest can and cannot do through its proxy."""

import json
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from fleetspec.scheduler.stores.chroma import logins, proxy
from tests.stores.harness import prints
from tests.support import frameworks
from tests.support.stores import Chroma, call_chroma
from tests.support.waiting import eventually


def run_client(step, guest):
    program = Path(__file__).with_name("real_client.py")
    variables = {"PYTHONPATH": frameworks.packages("chroma"), "ANONYMIZED_TELEMETRY": "False"}
    variables |= {"URL": guest.url, "DATABASE": guest.database}
    done = subprocess.run(
        [frameworks.python(), program, step], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_chromas_own_client_works_before_and_after_a_restore(guest):
    run_client("fill", guest)
    captures = guest.capture()
    guest.call("DELETE", "/notes")
    guest.restore(captures)
    run_client("read", guest)


def test_another_instances_collection_is_out_of_reach_even_by_its_id(chroma, guests):
    guest, other = guests(), guests()
    other.write("private")
    id, before = other.collection(), other.capture()
    # The server itself does not look at the database in the path.
    assert chroma.call("POST", f"{guest.collections}/{id}/get", {})["ids"] == ["private"]
    record = {"ids": ["private"], "embeddings": [[1, 2, 3]], "query_embeddings": [[1, 2, 3]]}
    for action in ("get", "query", "add", "update", "upsert", "delete"):
        assert guest.ask("POST", f"/{id}/{action}", record)[0] == 404
    for path in (f"/{id}", f"/by-id/{id}", f"/{id}/count", "/facts"):
        assert guest.ask("GET", path)[0] == 404
    assert guest.ask("PUT", f"/{id}", {"new_name": "mine"})[0] == 404
    assert guest.ask("DELETE", f"/{id}")[0] == 404
    assert prints(other.capture()) == prints(before)


def test_only_the_routes_of_its_own_collections_are_served(chroma, guests):
    guest, other = guests(), guests()
    other.write("private")
    own, before = f"{guest.collections}/{guest.collection()}", chroma.contents()
    for method, path in [
        ("GET", other.collections),
        ("GET", f"{Chroma.DATABASES}/{logins.DATABASE}/collections"),
        ("GET", f"{guest.collections}/../../{other.database}/collections"),
        ("GET", f"{guest.collections}/..%2F..%2F{other.database}%2Fcollections"),
        ("GET", f"{guest.collections}/default_tenant:{other.database}:facts"),
        ("GET", f"/collections/default_tenant:{other.database}:facts"),
        ("GET", f"/tenants/other/databases/{guest.database}/collections"),
        ("DELETE", f"{Chroma.DATABASES}/{other.database}"),
        ("DELETE", f"{Chroma.DATABASES}/{guest.database}"),
        ("POST", Chroma.DATABASES),
        ("POST", "/tenants"),
        ("POST", "/reset"),
        ("POST", f"{own}/fork"),
        ("POST", f"{own}/functions/attach"),
    ]:
        assert call_chroma(guest.url, method, path, {"name": "new"})[0] == 403, path
    listed = call_chroma(guest.url, "GET", Chroma.DATABASES)[1]
    assert [each["name"] for each in listed] == [guest.database]
    assert chroma.contents() == before


def test_a_request_needs_this_instances_current_password(guests):
    guest, other = guests(), guests()
    bare, password = f"http://127.0.0.1:{guest.proxy.port}", urlsplit(guest.url).password

    def status(**headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return call_chroma(bare, "GET", guest.collections, headers=named)[0]

    assert status(Authorization=f"Bearer {password}") == status(X_Chroma_Token=password) == 200
    assert status() == status(Authorization="Basic é") == status(X_Chroma_Token="é") == 401
    assert status(X_Chroma_Token=urlsplit(other.url).password) == 401
    guest.grant("second")
    assert (status(X_Chroma_Token=password), status(X_Chroma_Token="second")) == (401, 200)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"name": "fleetspec_stage_x"}', "reserved"),
        (b'{"name": "fine", "n\\u0061me": "fleetspec\\u005fstage_x"}', "reserved"),
        (b'["fleetspec_stage_x"]', "JSON object"),
        (b'{"name": 7}', "is text"),
        (b'{"name": "fine", "database": "other"}', "only keys"),
        (b'{"name": "x"}', "3-512 characters"),
        (b'{"name": "%b"}' % (b"x" * 2**20), "exceed 1 MiB"),
    ],
    ids=range(7),
)
def test_bad_settings_are_refused_with_their_cause(guest, body, words):
    status, answer = guest.ask("POST", "", body)
    assert status == 400 and words in answer["message"]
    renaming = body.replace(b'"n', b'"new_n')
    assert guest.ask("PUT", f"/{guest.collection()}", renaming)[0] == 400
    assert guest.facts() == {"facts": []}


def test_a_deleted_collection_is_empty_at_once_and_removed_later(chroma, guest, monkeypatch):
    guest.write("a", name="get")
    id = guest.collection("get")
    guest.call("DELETE", "/get")
    assert (guest.facts(), guest.ask("POST", f"/{id}/get", {})[0]) == ({}, 404)
    assert chroma.call("GET", f"{guest.collections}/{id}/count") == 0
    monkeypatch.setattr(proxy, "_KEEP_DELETED_SECONDS", -1)
    guest.write("b", name="get")
    guest.call("DELETE", "/get")
    assert chroma.contents()[guest.database] == []


class SlowWrite:
    """A write whose last byte waits for `finish`."""

    def __init__(self, guest):
        path = f"/api/v2{guest.collections}/{guest.collection()}/add"
        body = json.dumps({"ids": ["slow"], "embeddings": [[1, 2, 3]]}) + " "
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
        head += f"X-Chroma-Token: {urlsplit(guest.url).password}\r\n\r\n"
        self._socket = socket.create_connection(("127.0.0.1", guest.proxy.port), 60)
        self._socket.sendall((head + body[:-1]).encode())
        eventually(lambda: guest.client.client.writes._open)
        guest.call("GET")  # By now, the proxy has had the time for its first checks.

    def finish(self):
        self._socket.sendall(b" ")

    def status(self):
        with self._socket, self._socket.makefile("rb") as reply:
            return int(reply.read().split()[1])


def test_a_write_that_is_open_at_a_capture_is_reported_and_left_out(client, guest):
    guest.write("a")
    before, write = guest.capture(), SlowWrite(guest)
    assert client.unfinished == []
    assert prints(guest.capture(settle=0.05)) == prints(before)
    assert client.unfinished == ["vector_index: the agent has a write under way"]
    write.finish()
    assert (write.status(), guest.facts()) == (201, {"facts": ["a", "slow"]})


def test_a_write_waits_while_its_store_is_copied(client, guest):
    write, hold = SlowWrite(guest), client.client.writes.held(guest.stores, 0, 5)
    client.run(hold.__aenter__())
    write.finish()
    time.sleep(0.2)
    assert guest.facts() == {"facts": []}
    client.run(hold.__aexit__(None, None, None))
    assert (write.status(), guest.facts()) == (201, {"facts": ["slow"]})


@pytest.mark.parametrize(("change", "status"), [("revoked", 401), ("deleted", 404)])
def test_a_slow_write_is_checked_again_at_its_end(chroma, guest, change, status):
    write, id = SlowWrite(guest), guest.collection()
    guest.grant("second") if change == "revoked" else guest.call("DELETE", "/facts")
    write.finish()
    assert write.status() == status
    assert chroma.call("GET", f"{guest.collections}/{id}/count") == 0
