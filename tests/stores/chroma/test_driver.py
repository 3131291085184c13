"""Captures, restores, comparisons and erasure, on Chroma's real server."""

import contextlib
import itertools
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import msgspec
import pytest

from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.chroma import logins
from fleetspec.scheduler.stores.records import StoreError
from tests.stores.harness import fresh, paths, prints, refused, store
from tests.support.stores import Chroma


def test_a_restore_brings_back_every_record_and_setting(guest):
    numbers = random.Random(1)
    names = [f"record {n}" for n in range(600)]
    vectors = [[numbers.gauss(0, 1) for _ in range(3)] for _ in names]
    floats = [{"at": numbers.random() * 10 ** numbers.randint(-8, 12)} for _ in names]
    guest.write(*names, embeddings=vectors, metadatas=floats)
    odd = {"whole": 1.0, "int": 2**62, "list": ["b", "a", "b"], "yes": True, "é\n": "'\"\0"}
    guest.write("odd\0 ☃", embeddings=[[0, 0, 0]], metadatas=[odd], uris=["s3://x"])
    plain = guest.collection("plain", "ip", metadata={"owner": "ann", "weight": 0.1 + 0.2})
    guest.call("POST", f"/{plain}/add", {"ids": ["a"], "embeddings": [[0.1, 1e-30]]})
    guest.call("PUT", f"/{plain}", {"new_configuration": {"hnsw": {"ef_search": 55}}})
    guest.write("gone", name="emptied")
    guest.call("POST", f"/{guest.collection('emptied')}/delete", {"ids": ["gone"]})
    guest.collection("unused", "l2")

    def settings():
        kept = ("metadata", "dimension", "configuration_json")
        return {each["name"]: [each[key] for key in kept] for each in guest.call("GET")}

    then, exact, declared = guest.records(), guest.records("plain"), settings()
    captures = guest.capture()
    assert captures["vector_index"].version == "Chroma: 4 collections, 602 records"
    guest.write("later", "record 1")
    guest.write("later", name="added")
    guest.call("DELETE", "/plain")
    assert guest.client.fingerprints(guest.stores) != prints(captures)

    guest.restore(captures)
    now = guest.records()
    assert (settings(), guest.records("plain"), guest.records("emptied")) == (declared, exact, {})
    assert repr([(k, v[1:3], sorted(v[3].items())) for k, v in now.items()]) == repr(
        [(k, v[1:3], sorted(v[3].items())) for k, v in then.items()]
    )
    assert all(now[id][0] == pytest.approx(then[id][0], rel=1e-6) for id in then)
    # Chroma has rounded them, which must show neither in a fingerprint nor in a comparison.
    assert any(now[id][0] != then[id][0] for id in then)
    guest.write("one more")
    assert guest.client.lines(guest.store, captures, guest.capture()) == [
        "records of facts: 1 added, 0 removed, 0 changed",
        "+ record facts one more: document=one more, vector=[0.1, 0.2, 8]",
    ]


def test_a_changed_vector_alone_changes_the_fingerprint_even_after_a_restore(guest):
    guest.write("a")
    before = guest.capture()
    guest.restore(before)
    assert prints(guest.capture()) == prints(before)
    guest.write("a", embeddings=[[0.1, 0.201, 1]])
    after = guest.capture()
    assert prints(after) != prints(before)
    assert guest.client.lines(guest.store, before, after)[1:] == [
        "~ record facts a: vector=[0.1, 0.2, 1] -> [0.1, 0.201, 1]"
    ]


def test_a_comparison_names_collections_and_records(guest):
    guest.write("kept", "changed", "removed")
    before = guest.capture()
    guest.write("changed", metadatas=[{"by": "\x1b[2J"}], documents=["\x1b[2J"])
    guest.call("POST", f"/{guest.collection()}/delete", {"ids": ["removed"]})
    guest.call("PUT", f"/{guest.collection()}", {"new_metadata": {"v": 2}})
    guest.collection("other")
    lines = guest.client.lines(guest.store, before, guest.capture())
    assert lines[:2] == [
        "collections: 1 added, 0 removed, 1 changed",
        "records of facts: 0 added, 1 removed, 1 changed",
    ]
    assert [line.partition(":")[0] for line in lines[2:]] == [
        "+ collection other",
        "~ collection facts",
        "~ record facts changed",
        "- record facts removed",
    ]
    assert lines[3].endswith('metadata= -> {"v":2}') and "\x1b" not in "".join(lines)


def test_a_stage_is_hidden_and_changes_nothing_until_the_switch(chroma, client, guest):
    guest.write("then")
    captures = paths(guest.capture())
    guest.write("now")
    live, token = client.fingerprints(guest.stores), fresh()
    client.stage(guest.stores, captures, token)
    (staged,) = (c for c in chroma.call("GET", guest.collections) if c["name"] != "facts")
    assert (guest.facts(), guest.call("GET", "_count")) == ({"facts": ["now", "then"]}, 1)
    assert client.fingerprints(guest.stores) == live
    for method, path in (("GET", "name"), ("DELETE", "name"), ("PUT", "id")):
        assert guest.ask(method, f"/{staged[path]}", {})[0] == 404
    assert guest.ask("POST", f"/{staged['id']}/get", {})[0] == 404
    client.discard(guest.stores)
    assert chroma.contents()[guest.database] == ["facts"]

    client.switch(guest.stores, captures, token)
    assert guest.ask("GET")[0] == 401
    guest.grant()
    guest.write("after")
    client.stage(guest.stores, captures, token)
    client.switch(guest.stores, captures, token)
    assert guest.facts() == {"facts": ["after", "then"]}


@contextlib.contextmanager
def failing_after(chroma, changes):
    """Gives the URL of a relay that passes on so many changes, and loses the answer to the last."""
    left = [changes]

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            kind = {"Content-Type": "application/json"}
            request = Request(chroma.url + self.path, body, kind, method=self.command)
            if not left[0]:
                return
            try:
                reply = opener.open(request)
            except HTTPError as error:
                reply = error
            with reply:
                left[0] -= self.command != "GET" and not self.path.endswith("/get")
                if left[0]:
                    self.wfile.write(b"HTTP/1.0 %d -\r\n\r\n%b" % (reply.status, reply.read()))

        do_GET = do_POST = do_PUT = do_DELETE = relay

    opener = build_opener(ProxyHandler({}))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_switch_that_is_cut_after_any_step_ends_well_when_it_is_repeated(chroma, client, guest):
    guest.write("a")
    guest.write("b", name="second")
    captures = guest.capture()
    for changes in itertools.count(1):
        guest.write("later")
        token = fresh()
        client.stage(guest.stores, paths(captures), token)
        with failing_after(chroma, changes) as url, contextlib.suppress(StoreError):
            client.switch([msgspec.structs.replace(guest.store, url=url)], paths(captures), token)
            break
        assert guest.ask("GET")[0] == 401
        client.switch(guest.stores, paths(captures), token)
        assert client.fingerprints(guest.stores) == prints(captures)
        guest.grant()
        assert guest.facts() == {"facts": ["a"], "second": ["b"]}
        assert chroma.contents()[guest.database] == ["facts", "second"]
    assert changes > 8


def test_a_fork_gets_a_copy_and_an_erasure_takes_only_its_own(chroma, client, guests):
    parent = guests()
    parent.write("shared")
    before, captures, fork = chroma.contents(), parent.capture(), guests()
    fork.restore(captures)
    fork.write("own")
    fork.write("deleted", name="deleted")
    fork.call("DELETE", "/deleted")
    client.stage(fork.stores, paths(captures), fresh())
    assert fork.facts() == {"facts": ["own", "shared"]}
    for _ in range(2):
        client.erase(fork.stores)
    assert (chroma.contents(), fork.ask("GET")[0]) == (before, 401)
    assert parent.facts() == {"facts": ["shared"]}


@pytest.mark.parametrize("ending", ["erasure", "restore", "deletion"])
def test_the_lists_of_deleted_records_never_reach_another_instance(client, guests, ending):
    """Chroma gives the lists of a deleted collection to the next records that anyone adds."""
    first, second = guests(), guests()
    empty = first.capture()
    first.write("private", metadatas=[{"diagnoses": ["private"]}])
    if ending == "erasure":
        client.erase(first.stores)
    elif ending == "restore":
        first.restore(empty)
    else:
        first.call("DELETE", "/facts")
    second.write("own")
    assert second.records()["own"][3] is None


def test_a_shared_database_is_never_captured_or_erased(chroma, client, guests):
    place = f"shared_{fresh()}"
    first, second = guests(place=place), guests(place=place)
    first.write("for all")
    assert first.capture() == {}
    client.erase(first.stores)
    assert (first.ask("GET")[0], second.facts()) == (401, {"facts": ["for all"]})
    assert naming.user(first.store) not in chroma.contents()[logins.DATABASE]


def test_collections_are_checked_against_the_embedding_pin(client, guest):
    guest.write("a")
    guest.collection("products", "ip")
    columns = client.vectors(guest.store)
    assert naming.misfits(columns, 3, "cosine") == [
        "the collection products is indexed by inner_product, not cosine"
    ]
    assert naming.misfits(columns, 4, "inner_product") == [
        "the collection facts has 3 dimensions, not 4",
        "the collection facts is indexed by cosine, not inner_product",
    ]


def test_more_collections_and_bytes_than_one_call_carries(guest):
    for number in range(101):
        guest.collection(f"empty{number}")
    for name in "abc":
        guest.write(name, metadatas=[{"text": name * 600_000}])
    assert len(guest.call("GET")) == 102 and len(guest.call("GET", "?limit=5&offset=100")) == 2
    captures = guest.capture()
    assert captures["vector_index"].version == "Chroma: 102 collections, 3 records"
    guest.restore(captures)


def test_what_cannot_be_restored_fails_by_name(client, guest):
    guest.write("a")
    captures = paths(guest.capture())
    guest.write("huge", embeddings=[[3e38] * 3])
    with refused("failed", "'huge' in the collection facts", "delete that record"):
        guest.capture()
    captures["vector_index"].write_bytes(captures["vector_index"].read_bytes()[:-20])
    with refused("damaged", "cut short"):
        client.switch(guest.stores, captures, fresh())
    assert guest.facts() == {"facts": ["a", "huge"]}


def test_a_restore_and_a_password_outlast_a_crash_of_the_server(client, guests):
    with Chroma() as server:
        client.erase([store("chroma", server.url)])  # The server has never had an instance.
        guest = guests(server.url)
        guest.write("a", "bb", "ccc")
        captures = guest.capture()
        guest.restore(captures)
        server.kill()
        assert guest.ask("GET") == (
            503,
            {
                "error": "InternalError",
                "message": "the store vector_index is out of reach; try again",
            },
        )
        with refused("unavailable", "out of reach"):
            guest.capture()
        server.start()
        assert client.fingerprints(guest.stores) == prints(captures)
        assert guest.facts() == {"facts": ["a", "bb", "ccc"]}


def test_marks_are_listed_until_their_instance_is_erased(client, guests):
    one, other, elsewhere = guests(), guests(), guests(place="other_{instance}")
    for guest in (one, other, elsewhere):
        client.grant(guest.stores, "second", mark=f"of {guest.store.instance}")
    client.erase(other.stores)
    marks = client.marks(one.store)
    assert marks[one.store.instance] == f"of {one.store.instance}"
    assert not {other.store.instance, elsewhere.store.instance} & marks.keys()
