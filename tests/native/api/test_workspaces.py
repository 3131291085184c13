"""Processes, files and ports through the API, on an instance of the other host."""

import asyncio
import contextlib
import hashlib
import http.client
import itertools
import os
import random
import sys
import threading

import aiohttp
import httpx2
import pytest

from fleetspec.contract import control, workspace
from fleetspec_client import ApiError, AsyncClient, Client
from tests.support import workspaces
from tests.support.live_fleet import token
from tests.support.shop import create, document
from tests.support.waiting import eventually, in_background


@pytest.fixture
def instance(fleet, guest):
    return create(fleet).rpartition("/")[2]


@pytest.fixture
def client(fleet):
    with Client(fleet.host.url, "sales", token("CODER"), retries=1) as client:
        yield client


@pytest.fixture
def place(client, instance):
    return client.workspace(instance)


@pytest.fixture
def port(place):
    started = place.start([sys.executable, str(workspaces.DEV_SERVER), "0"], background=True)
    return int(text_until(place.output(started), b"\n").split()[-1])


def text_until(outputs, end):
    text = b""
    while end not in text:
        text += b"".join(chunk.data for chunk in next(outputs).chunks)
    return text


def open_requests(fleet, instance):
    vm = fleet.owner(instance).manager.registry.loaded[instance].vm
    return vm.callers.open


def test_a_command_gets_its_words_as_they_are_and_ends_with_its_status(fleet, place, guest):
    script = 'echo "$0 $A"; pwd; echo bad >&2; exit 7'
    done = place.run(["sh", "-c", script, "$(x); y"], env={"A": "é"})
    assert done.stdout.decode() == f"$(x); y é\n{guest.home}\n"
    assert (done.stderr, done.exit.status) == (b"bad\n", 7)
    assert place.run("kill -9 $$").exit.signal == 9
    assert place.run("sleep 60", timeout=0.2).exit.timed_out
    for options, said in (({}, "cannot run nope"), ({"cwd": "/none"}, "/none does not exist")):
        with pytest.raises(ApiError, match=said):
            place.run(["nope"], **options)
    events = fleet.hosts["beta"].call(control.AUDIT, action="exec")
    assert (events[0].actor, events[0].detail) == ("client:coder", "sh")


def test_no_output_is_lost_to_a_slow_reader_and_a_background_process_says_what_it_lost(place):
    assert place.run("head -c 9000000 /dev/zero; echo end >&2").stdout == bytes(9_000_000)
    unread = place.start("head -c 9000000 /dev/zero", background=True)
    eventually(lambda: place.process(unread).exit)
    outputs = list(place.output(unread))
    kept = sum(len(chunk.data) for each in outputs for chunk in each.chunks)
    assert outputs[0].dropped + kept == 9_000_000 and 2**19 < kept < 2**21
    with pytest.raises(ApiError, match="too_large"):
        place.run("yes", limit=2**20)
    eventually(lambda: place.processes()[-1].exit or list(place.output(place.processes()[-1])))


def test_a_child_in_the_background_neither_delays_its_parent_nor_dies_with_it(place, guest):
    place.run("(until [ -e go ]; do echo .; sleep 0.02; done; echo .; touch lived) &")
    place.write("go", "")
    eventually((guest.home / "lived").exists)


def test_input_signals_and_holds(place, guest):
    cat = place.start("cat", stdin=True)
    terminal = place.start("sh", terminal=(24, 80))
    place.start("sleep 60", keep_awake=False)
    assert guest.holds == 1
    data = random.Random(1).randbytes(3 * 2**20)
    sending = in_background(place.send, cat, data, close=True)
    assert b"".join(c.data for each in place.output(cat) for c in each.chunks) == data
    sending.result(30)
    assert guest.holds == 0
    with pytest.raises(ApiError, match="409 conflict"):
        place.send(cat, "more")
    place.resize(terminal, 45, 123)
    place.send(terminal, "stty size\n")
    assert text_until(place.output(terminal), b"45 123")
    place.signal(terminal, 9)
    assert list(place.output(terminal))[-1].exit.signal == 9


def test_a_repeated_start_runs_once(fleet, instance, guest):
    body, key = {"command": ["sh", "-c", "echo x >> ran"]}, {"Idempotency-Key": "k"}
    path = f"/instances/{instance}/processes"
    first, again = (fleet.ok("POST", path, body, by="CODER", headers=key) for _ in range(2))
    eventually(lambda: fleet.ok("GET", f"{path}/{first['id']}", by="CODER")["exit"])
    assert (first["id"], (guest.home / "ran").read_text()) == (again["id"], "x\n")


def test_streams_keep_nothing_awake_and_go_on_after_sleeps_and_restarts(
    fleet, client, place, instance
):
    terminal = place.start("cat", terminal=(24, 80))
    outputs = place.output(terminal)
    with place.watch(".") as changes:
        for number, disturb in enumerate((lambda: None, fleet.hosts["beta"].restart, lambda: None)):
            word = f"word-{number}".encode()
            heard = in_background(text_until, outputs, b"%s\r\n%s\r\n" % (word, word))
            changed = in_background(next, changes)
            eventually(lambda: fleet.hosts["beta"].worker._scheduler._leases)
            place.stat(".")
            eventually(lambda: open_requests(fleet, instance) == 0)
            client.sleep(instance)
            disturb()
            place.send(terminal, word + b"\n")
            place.make_directory(word.decode())
            assert heard.result(30) == b"%s\r\n%s\r\n" % (word, word)
            assert [each.name for each in changed.result(30).changes] == [word.decode()]


def test_output_from_before_a_restore_is_not_continued(place, guest):
    cat = place.start("echo one; cat", stdin=True)
    outputs = place.output(cat)
    text_until(outputs, b"one")
    guest.publish(lineage="7")
    place.send(cat, "two")
    with pytest.raises(ApiError, match="restored"):
        text_until(outputs, b"never")


def test_files_move_both_ways_and_are_listed_by_page(place, guest):
    data = random.Random(2).randbytes(5 * 2**20 + 3)
    name = "new dir/ü &?#%.bin"
    entry = place.write(name, (data[at : at + 70_000] for at in range(0, len(data), 70_000)), 0o751)
    assert (entry.path, entry.size, entry.mode) == (f"{guest.home}/{name}", len(data), 0o751)
    assert b"".join(place.download(name)) == data
    (guest.home / "link").symlink_to(name)
    place.write("link", "through")
    assert (place.read(name), place.stat(name).mode) == (b"through", 0o751)
    assert place.stat("link").link.text == name
    assert place.read("/proc/sys/kernel/ostype") == b"Linux\n"
    place.move("new dir", "a/b")
    (guest.home / os.fsdecode(b"\xff")).touch()
    for number in range(1100):
        (guest.home / f"a/{number:04}").touch()
    paths = [each.path.removeprefix(f"{guest.home}/") for each in place.entries(".", depth=2)]
    assert paths == ["a", *(f"a/{number:04}" for number in range(1100)), "a/b", "link", "\ufffd"]
    place.remove("a")
    assert not (guest.home / "a").exists()


@pytest.mark.parametrize(
    ("method", "arguments", "said"),
    [
        ("read", ["missing"], "404 not_found: missing"),
        ("read", ["."], "is a directory"),
        ("read", ["/dev/zero"], "is a device"),
        ("write", [".", "x"], "is a directory"),
        ("write", ["a\0b", "x"], "400 invalid"),
        ("make_directory", ["."], "409 exists"),
        ("move", ["missing", "b"], "not_found"),
        ("process", ["0" * 16], "no such process"),
        ("call", [1], "502 closed"),
        ("call", [99999], "from 1 to 65535"),
    ],
)
def test_a_mistake_is_named(single, guest_of, method, arguments, said):
    guest_of(single)
    with Client(single.host.url, "sales", token("CODER")) as client:
        place = client.workspace(client.create("box"))
        with pytest.raises(ApiError, match=said):
            getattr(place, method)(*arguments)


def test_a_user_has_only_its_own_access(client, instance, tmp_path_factory):
    nobody, top = client.workspace(instance, "nobody"), f"/dev/shm/{os.urandom(8).hex()}"
    root = client.workspace(instance)
    root.make_directory(top, 0o777)
    try:
        root.write(f"{top}/private", "secret", 0o600)
        for attempt in (nobody.read, lambda path: nobody.write(path, "mine")):
            with pytest.raises(ApiError, match="403 denied"):
                attempt(f"{top}/private")
        assert nobody.write(f"{top}/own", "x").owner == "nobody"
        assert nobody.run("id -un; echo $USER").stdout == b"nobody\nnobody\n"
        assert root.read(f"{top}/private") == b"secret"
    finally:
        root.remove(top)
    with pytest.raises(ApiError, match="no user 'ghost'"):
        client.workspace(instance, "ghost").run("id")


@pytest.mark.parametrize("framing", ["Content-Length", "Transfer-Encoding"])
def test_a_cut_upload_leaves_the_old_file_and_nothing_else(fleet, place, instance, guest, framing):
    place.write("file", "old")
    line = http.client.HTTPConnection(fleet.host.address, fleet.port)
    line.putrequest("PUT", f"/v1/tenants/sales/instances/{instance}/files?path=file")
    line.putheader("Authorization", f"Bearer {token('CODER')}")
    line.putheader(framing, "99" if framing == "Content-Length" else "chunked")
    line.endheaders(b"3\r\nnew\r\n")
    eventually(lambda: open_requests(fleet, instance))
    line.close()
    eventually(lambda: not open_requests(fleet, instance))
    assert (place.read("file"), os.listdir(guest.home)) == (b"old", ["file"])


def test_a_download_that_its_vm_does_not_finish_fails(fleet, place, instance):
    place.run("truncate -s 1G large")
    pieces = place.download("large")
    next(pieces)
    fleet.hosts["beta"].loop.call_soon_threadsafe(fleet.hosts["beta"].machine(instance).die)
    with pytest.raises(httpx2.TransportError):
        for _ in pieces:
            pass


def test_a_watch_sees_a_tree_and_no_temporary_name(place):
    with place.watch(".", recursive=True, entries=True) as batches:
        changes = (each for batch in batches for each in batch.changes)

        def seen(count):
            return [(each.type, each.name) for each in itertools.islice(changes, count)]

        place.make_directory("d")
        assert seen(1) == [("create", "d")]
        place.write("d/f", "one")
        place.write("d/f", "two")
        assert seen(3) == [("create", "d/f"), ("write", "d/f"), ("write", "d/f")]
        place.move("d", "e")
        assert seen(3) == [("rename", "d"), ("create", "e"), ("create", "e/f")]
        place.remove("e/f")
        assert seen(1) == [("remove", "e/f")]


def test_a_port_gets_the_request_without_the_token_and_bodies_stream(place, port):
    said = place.call(port, "/a%2Fb?c=d", headers={"X-Own": "1"}).json()
    assert (said["path"], said["headers"]["X-Own"]) == ("/a%2Fb?c=d", "1")
    assert "Authorization" not in said["headers"]
    data = random.Random(3).randbytes(6 * 2**20)
    assert place.call(port, method="PUT", content=data).status_code == 204
    assert (
        hashlib.sha256(place.call(port, "/file").content).digest() == hashlib.sha256(data).digest()
    )


def test_a_websocket_sleeps_through_pings_and_wakes_for_a_message(
    fleet, client, place, instance, port
):
    async def talk():
        url, headers = place.port_url(port) + "echo", {"Authorization": f"Bearer {token('CODER')}"}
        async with (
            aiohttp.ClientSession(headers=headers) as session,
            session.ws_connect(url, autoping=False) as line,
        ):
            for word in ("one", "two"):
                await asyncio.to_thread(eventually, lambda: not open_requests(fleet, instance))
                await asyncio.to_thread(client.sleep, instance)
                await line.ping(b"hi")
                assert (await line.receive()).data == b"hi"
                assert (await asyncio.to_thread(client.get, instance)).state == "asleep"
                await line.send_str(word)
                assert await line.receive_str() == word

    asyncio.run(asyncio.wait_for(talk(), 60))


def test_the_async_client_has_every_call(fleet, instance, port):
    async def use(place):
        assert (await place.run("echo hi")).stdout == b"hi\n"
        shell = await place.start("sh", terminal=(24, 80))
        await place.resize(shell, 30, 90)
        await place.send(shell, "exit 4\n")
        assert [each async for each in place.output(shell)][-1].exit.status == 4
        assert await place.process(shell) in await place.processes()
        await place.signal(shell)
        async with place.watch(".") as changes:
            await place.make_directory("d")
            assert (await anext(changes)).changes[0].name == "d"
        await place.write("d/a", "text")
        assert (await place.move("d/a", "d/b")) == await place.stat("d/b")
        assert await place.read("d/b") == b"".join([each async for each in place.download("d/b")])
        await place.remove("d/b")
        assert [each async for each in place.entries("d")] == []
        assert (await place.call(port)).json()["served"] == 1

    async def main():
        async with AsyncClient(fleet.host.url, "sales", token("CODER")) as client:
            await use(client.workspace(instance))

    asyncio.run(main())


def test_an_agent_without_a_port_takes_no_request_and_an_old_guest_no_command(start, guest_of):
    spec = document(hosts=("alpha",))
    spec["tenants"]["sales"]["agents"]["box"]["port"] = "none"
    guest_of(fleet := start(spec))
    fleet.guests.revision = 1
    with Client(fleet.host.url, "sales", token("CODER")) as client:
        box = client.create("box")
        with pytest.raises(ApiError, match="`port: none`"):
            client.call(box)
        with pytest.raises(ApiError, match="agent upgrade"):
            client.workspace(box).run("true")


@pytest.mark.parametrize(
    "reply",
    [
        workspace.HEADER.pack(2**31, 0),
        workspace.HEADER.pack(2, 0) + b"[]",
        workspace.HEADER.pack(13, 2**60) + b'{"result":{}}',
        workspace.HEADER.pack(200_000, 0) + b'{"result":' * 20_000,
        workspace.HEADER.pack(44, 0) + b'{"error":{"code":"unknown","message":"gone"}}',
    ],
)
def test_a_hostile_guests_answer_is_refused(single, reply):
    def answer(_, line):
        line.socket.sendall(reply)
        done.wait(30)

    path, done = create(single), threading.Event()
    with workspaces.hostile(answer), contextlib.ExitStack() as stack:
        stack.callback(done.set)
        for route in ("files/entry?path=a", f"processes/{'0' * 16}/output"):
            refused = single.ask("GET", f"{path}/{route}", by="CODER")
            assert (refused.status, "malformed" in refused.body["message"]) == (502, True)
