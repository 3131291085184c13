"""E2B's released SDKs and its API, against two hosts."""

import gzip
import http.client
import json
import os
import sys
import time
from types import SimpleNamespace

import pytest

from fleetspec.contract import control
from fleetspec_client import Client
from tests.support import e2b, workspaces
from tests.support.live_fleet import token
from tests.support.shop import document
from tests.support.waiting import eventually

TOUR = """
import asyncio, io, e2b
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery

def refused(kind, work, said=""):
    try:
        work()
    except kind as error:
        assert said in str(error), error
        return error
    raise AssertionError("it was not refused")

box = Sandbox.create("box", metadata={"user": "a&b=c%20"}, envs={"KEY": "planted"}, memory_mb=512)
run, files = box.commands.run, box.files
assert (box.get_info().cpu_count, box.is_running()) == (2, True)
assert run("echo $A", envs={"A": "é"}).stdout == "é\\n"
assert refused(e2b.CommandExitException, lambda: run("exit 3")).exit_code == 3
refused(e2b.TimeoutException, lambda: run("sleep 60", timeout=0.5))
assert len(run("head -c 5000000 /dev/zero").stdout) == 5_000_000
watch = files.watch_dir(".", include_entry=True)
home = files.write("a.txt", "one", metadata={"by": "me"}).path.removesuffix("/a.txt")
events = [(each.type.name, each.entry.size) for each in watch.get_new_events()]
assert events == [("CREATE", 3), ("WRITE", 3)]
assert watch.get_new_events() == []
watch.stop()
files.write_files([{"path": f"{home}/d/ü b", "data": "two"}, {"path": "d/c", "data": b""}])
files.write("d/z", io.BytesIO(bytes(3_000_000)), gzip=True)
assert [(e.name, e.size) for e in files.list("d")] == [("c", 0), ("z", 3_000_000), ("ü b", 3)]
assert files.rename("a.txt", "b.txt").metadata == {"by": "me"}
refused(e2b.FileNotFoundException, lambda: files.read("a.txt"))
files.remove("a.txt")

cat = run("cat", background=True, stdin=True, timeout=0)
cat.disconnect()
assert (box.pause(), box.is_running(), box.pause()) == (True, False, False)
refused(e2b.SandboxNotRunningException, lambda: files.read("b.txt"), "paused")
box.connect()
again = box.commands.connect(cat.pid)
box.commands.stream_input(cat.pid, ["still ", b"here"])
again.close_stdin()
assert again.wait().stdout == "still here"
terminal, screen = box.pty.create(PtySize(rows=24, cols=80)), []
box.pty.resize(terminal.pid, PtySize(rows=45, cols=123))
box.pty.send_stdin(terminal.pid, b"stty size; exit\\n")
terminal.wait(on_pty=screen.append)
assert b"45 123" in b"".join(screen)
assert box.get_metrics()[0].mem_total > 0
found = Sandbox.list(query=SandboxQuery(metadata={"user": "a&b=c%20"})).next_items()
assert [each.sandbox_id for each in found] == [box.sandbox_id]
refused(e2b.SandboxException, lambda: box.update_network({}), "does not support")
refused(e2b.SandboxException, lambda: Sandbox.create("box", network={"allow_out": []}), "allowOut")

async def asynchronously():
    same, seen = await AsyncSandbox.connect(box.sandbox_id), asyncio.Queue()
    watch = await same.files.watch_dir(".", seen.put_nowait)
    await same.files.make_dir("watched")
    assert (await seen.get()).name == "watched"
    await watch.stop()

asyncio.run(asynchronously())
waiting = run("sleep 60", background=True)
assert (box.kill(), box.kill(), box.is_running()) == (True, False, False)
refused(e2b.SandboxNotRunningException, waiting.wait)
"""


@pytest.fixture
def ask(fleet):
    def ask(method, path, body=None, *, by="CODER", host=None, **headers):
        line = http.client.HTTPConnection((host or fleet.host).address, fleet.port, timeout=60)
        sent = {name.replace("_", "-"): value for name, value in headers.items()}
        sent = sent if headers else {"X-API-Key": token(by)}
        line.request(method, path, json.dumps(body) if isinstance(body, dict) else body, sent)
        with line.getresponse() as reply:
            content = json.loads(reply.read() or "null")
        line.close()
        return SimpleNamespace(status=reply.status, body=content, headers=reply.headers)

    return ask


@pytest.fixture
def new(ask):
    def new(template="box", **fields):
        made = ask("POST", "/v2/sandboxes", {"templateID": template, **fields})
        assert made.status == 201, made
        own = made.body["sandboxID"]
        inside = {"E2b_Sandbox_Id": own, "X_Access_Token": made.body["envdAccessToken"]}
        return SimpleNamespace(id=own, path=f"/sandboxes/{own}", inside=inside, made=made.body)

    return new


def stored(fleet):
    return {
        each["id"]: each["state"] for each in fleet.ok("GET", "/instances?agent=box")["instances"]
    }


def test_the_python_sdk(fleet, guest):
    e2b.run_python(TOUR, e2b.environment(fleet.host.url, token("CODER")))
    assert fleet.guests.environments == [{"KEY": "planted"}]
    assert stored(fleet) == {}


def test_the_javascript_sdk(fleet, guest, tmp_path):
    assert e2b.run_javascript(tmp_path, e2b.environment(fleet.host.url, token("CODER"))) == "done\n"


def test_variables_are_stored_nowhere_on_the_host(fleet, new):
    new(envVars={"KEY": "planted-secret"})
    files = [path for path in fleet.root.rglob("*") if path.is_file() and "jails" not in path.parts]
    assert not [path for path in files if b"planted-secret" in path.read_bytes()[: 2**24]]


def test_a_timeout_kills_or_pauses_and_traffic_resumes_only_if_asked(fleet, guest, ask, new):
    killed, paused = new(), new(autoPause=True)
    resuming = new(autoPause=True, autoResume={"enabled": True})
    for each in (killed, paused, resuming):
        assert ask("POST", f"{each.path}/timeout", {"timeout": 0}).status == 204
        assert ask("GET", "/health", **each.inside).status == 502
    assert ask("POST", f"{killed.path}/connect").status == 404
    eventually(lambda: stored(fleet) == {paused.id: "asleep", resuming.id: "asleep"}, 30)
    assert "was not found" in ask("GET", "/files?path=x", **paused.inside).body["message"]
    assert ask("GET", "/files?path=x", **resuming.inside).status == 404
    assert stored(fleet) == {paused.id: "asleep", resuming.id: "awake"}
    assert [ask("GET", each.path).body["state"] for each in (paused, resuming)] == [
        "paused",
        "running",
    ]


def test_a_sandbox_that_only_sleeps_is_running_and_its_timeout_outlasts_a_restart(fleet, ask, new):
    box = new(timeout=600)
    fleet.ok("POST", f"/instances/{box.id}/sleep")
    ends = ask("GET", box.path).body["endAt"]
    fleet.owner(box.id).restart()
    assert ask("GET", "/health", **box.inside).status == 204
    assert ask("POST", f"{box.path}/connect", {"timeout": 5}).body["endAt"] == ends
    assert stored(fleet) == {box.id: "asleep"}


def test_forks_and_snapshots_outlive_their_sandbox_which_goes_with_the_last(fleet, ask, new):
    def notes(sandbox, note=None):
        return fleet.ok("POST", f"/instances/{sandbox}/-/", note)["notes"]

    box = new()
    notes(box.id, b"first")
    snapshot = ask("POST", f"{box.path}/snapshots", {"name": "Clean state"}).body["snapshotID"]
    notes(box.id, b"second")
    (fork,) = (each["sandbox"]["sandboxID"] for each in ask("POST", f"{box.path}/fork").body)
    assert [ask("DELETE", box.path).status for _ in range(2)] == [204, 404]
    copy = new("Clean state", metadata={"own": "1"})
    assert (notes(fork), notes(copy.id)) == (["first", "second"], ["first"])
    assert [each["metadata"] for each in ask("GET", "/v2/sandboxes").body] == [{"own": "1"}, {}]
    assert ask("GET", "/snapshots").body == [{"snapshotID": snapshot, "names": ["Clean state"]}]
    assert [ask("DELETE", f"/templates/{snapshot}").status for _ in range(2)] == [204, 404]
    ask("DELETE", copy.path)
    assert stored(fleet) == {box.id: "asleep", fork: "awake"}
    ask("DELETE", f"/sandboxes/{fork}")
    assert stored(fleet) == {}


def test_a_list_pages_through_both_hosts_in_order_and_fails_without_one(fleet, ask, new):
    made, listed, following = [new().id for _ in range(5)], [], ""
    while following is not None:
        page = ask("GET", f"/v2/sandboxes?limit=2&nextToken={following}")
        listed += (each["sandboxID"] for each in page.body)
        following = page.headers["X-Next-Token"]
    assert listed == made[::-1]
    fleet.hosts["beta"].stop_worker()
    fleet.hosts["beta"].close_ports()
    assert "beta" in ask("GET", "/v2/sandboxes").body["message"]


def test_each_token_reaches_only_what_it_is_for(fleet, guest, ask, new):
    box, other = new(), new()
    envd, traffic = box.made["envdAccessToken"], box.made["trafficAccessToken"]
    creation = ("POST", "/v2/sandboxes", {"templateID": "box"})
    for who, status in {"WEB": 403, "OLD": 403, "ADMIN": 403, "OTHER": 403, "WRONG": 401}.items():
        assert ask(*creation, by=who).status == status
    assert ask("GET", box.path, by="OTHER").status == 404
    assert ask("GET", box.path, X_API_Key=envd).status == 403
    for path in ("/health", "/files?path=x"):
        for given in (other.made["envdAccessToken"], traffic, token("CODER")):
            assert ask("GET", path, **box.inside | {"X_Access_Token": given}).status == 403
    for path in (f"{other.id}/processes", f"{box.id}/-/", box.id):
        assert fleet.ask("GET", f"/instances/{path}", by=envd).status == 403
    assert fleet.ask("GET", f"/instances/{box.id}/processes", by=traffic).status == 403
    spec = document()
    spec["tenants"]["sales"]["clients"]["coder"]["scopes"].remove("workspace")
    fleet.apply(spec)
    assert ask("GET", "/health", **box.inside).status == 401


def test_a_port_is_public_only_if_the_spec_says_so(fleet, guest, ask, new):
    box = new()
    with Client(fleet.host.url, "sales", token("CODER")) as client:
        place = client.workspace(box.id)
        server = place.start([sys.executable, str(workspaces.DEV_SERVER), "0"], background=True)
        eventually(lambda: b"\n" in next(place.output(server)).chunks[0].data)
        port = int(next(place.output(server)).chunks[0].data.split()[-1])

    def statuses(sandbox, number=port, **headers):
        own = {"Host": f"{number}-{sandbox.id}.localhost", **headers}
        return {ask("GET", "/v1/health", host=host, **own).status for host in fleet.hosts.values()}

    assert statuses(box) == {403}
    own = {"E2b_Traffic_Access_Token": box.made["trafficAccessToken"], "Authorization": "its own"}
    for host in fleet.hosts.values():
        seen = ask("GET", "/", host=host, Host=f"{port}-{box.id}.localhost", **own).body["headers"]
        assert seen["Authorization"] == "its own" and "fs1." not in str(seen)
        assert not [name for name in seen if name.lower().startswith("fleetspec")]
    spec = document()
    spec["tenants"]["sales"]["agents"]["box"]["public_ports"] = [port]
    fleet.apply(spec)
    assert (statuses(box), statuses(box, port + 1), statuses(box, 0)) == ({200}, {403}, {400})
    assert statuses(new(network={"allowPublicTraffic": False})) == {403}
    assert fleet.ask("GET", "/instances", by="").status == 401


@pytest.mark.parametrize(
    ("fields", "status", "said"),
    [
        ({"templateID": "nope"}, 404, "not an `on_demand` agent"),
        ({"templateID": "notes"}, 400, "no template"),
        ({"volumeMounts": []}, 501, "volumeMounts"),
        ({"network": {"denyOut": []}}, 501, "denyOut"),
        ({"network": {"allowPublicTraffic": True}}, 400, "public_ports"),
        ({"cpuCount": 7}, 400, "no such size"),
        ({"metadata": {"a b": "c"}}, 400, "metadata"),
        ({"timeout": -1}, 400, "timeout"),
    ],
)
def test_what_cannot_be_done_is_refused(fleet, ask, fields, status, said):
    refused = ask("POST", "/sandboxes", {"templateID": "box", **fields})
    assert (refused.status, refused.body["code"], said in refused.body["message"]) == (
        status,
        status,
        True,
    )
    assert stored(fleet) == {}


def test_an_upload_that_is_not_whole_leaves_no_file(fleet, guest, ask, new):
    box = new()
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nthe start'
    for body, headers in (
        (gzip.compress(os.urandom(1000))[:-9], {"Content_Encoding": "gzip"}),
        (gzip.compress(b"a") * 2, {"Content_Encoding": "gzip"}),
        (form, {"Content_Type": "multipart/form-data; boundary=b"}),
    ):
        assert ask("POST", "/files?path=f", body, **box.inside, **headers).status == 400
    assert os.listdir(guest.home) == []
    assert "signed URLs" in ask("GET", "/files?path=f&signature=x", Accept="*/*").body["message"]


def test_a_sandbox_that_does_not_start_is_erased(fleet, ask):
    fleet.guests.failing_images.add("web")
    began, failed = time.time(), ask("POST", "/sandboxes", {"templateID": "box"})
    assert (failed.status, stored(fleet)) == (503, {})
    assert any(
        host.call(control.AUDIT, action="erase", since=began) for host in fleet.hosts.values()
    )
