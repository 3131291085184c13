"""Commands, terminals, files and ports in real guests."""

import asyncio
import base64
import contextlib
import io
import random
import ssl
import subprocess
import urllib.request
import zipfile

import aiohttp
import pytest

from fleetspec.contract import layout, workspace
from fleetspec_client import ApiError, Client
from tests.support import e2b, lab_ingress, lab_services, workspaces
from tests.support.waiting import eventually, in_background
from tests.vm.parts.workspace import MIRROR_ADDRESS, MIRROR_PORT

TOKEN = lab_ingress.TOKENS["backend"]
MIRROR = f"""
set -e
mkdir -p /run/mirror/simple/devserver
base64 -d > /run/mirror/simple/devserver/devserver-1-py3-none-any.whl
ip netns add mirror
ip link add mirror type veth peer name wire netns mirror
ip address add 10.77.6.1/24 dev mirror; ip link set mirror up
ip -n mirror address add {MIRROR_ADDRESS}/24 dev wire; ip -n mirror link set wire up
systemd-run --collect --unit lab-mirror ip netns exec mirror \
    python3 -c 'import http.server as h, os, socketserver as s; os.chdir("/run/mirror"); \
s.TCPServer(("", {MIRROR_PORT}), h.SimpleHTTPRequestHandler).serve_forever()'
"""
CODING_AGENT = """
import json, os, ssl, sys, urllib.request
from e2b import Sandbox

def visit():
    host = {"Host": box.get_host(8000)}
    request = urllib.request.Request(os.environ["E2B_API_URL"], headers=host)
    return json.load(urllib.request.urlopen(request, context=ssl.create_default_context()))

box = Sandbox.create(timeout=900, envs={"MIRROR": sys.argv[1]}, request_timeout=300)
try:
    assert box.commands.run("whoami; pwd; sudo whoami").stdout == "user\\n/home/user\\nroot\\n"
    mirror = "--trusted-host ${MIRROR%:*} -i http://$MIRROR/simple"
    box.commands.run(f"pip install --break-system-packages {mirror} devserver", timeout=600)
    server = box.commands.run("python -m devserver 8000", background=True, timeout=0)
    next(iter(server))
    before = visit()
    assert box.pause() and not box.is_running()
    after = Sandbox.connect(box.sandbox_id) and visit()
    assert (after["pid"], after["served"]) == (server.pid, before["served"] + 1)
    snapshot = box.create_snapshot().snapshot_id
    with Sandbox.create(snapshot, request_timeout=300) as copy:
        assert [each.pid for each in copy.commands.list()] == [server.pid]
    Sandbox.delete_snapshot(snapshot)
finally:
    box.kill()
"""


@pytest.fixture
def client(lab, app):
    url, ca = f"https://127.0.0.1:{app.port}", str(lab.directory / "secrets/tls-cert")
    with Client(url, "demo", TOKEN, ca=ca) as client:
        client.url, client.ca = url, ca
        yield client


@pytest.fixture
def create(client):
    made = []
    yield lambda agent: made.append(client.create(agent)) or made[-1]
    for each in made:
        client.erase(each)


def text_until(outputs, end):
    text = b""
    while end not in text:
        text += b"".join(chunk.data for chunk in next(outputs).chunks)
    return text


@pytest.mark.needs("subject")
def test_a_terminal_and_a_watch_go_on_after_a_sleep_and_files_move_whole(client, subject):
    subject.ask()
    place, data = client.workspace(subject.info.id), random.Random(1).randbytes(2**21)
    terminal = place.start("sh", terminal=(31, 99))
    with place.watch("/data") as batches:
        screen = in_background(text_until, place.output(terminal), b"31 99")
        changes = in_background(next, batches)
        place.stat("/data")
        subject.sleep()
        place.send(terminal, "stty size\n")
        place.write("/data/file", data)
        assert screen.result(120) and changes.result(120).changes[0].name == "file"
    assert (place.read("/data/file") == data, subject.info.generation) == (True, 2)
    assert place.call(8080).json()["memory"] == []
    line = f"socket.create_connection(('{layout.GUEST_ADDRESS}', {workspace.PORT})).recv(1)"
    assert place.run(["python3", "-Sc", f"import socket; print({line})"]).stdout == b"b''\n"


@pytest.mark.full
@pytest.mark.needs("subject")
def test_the_commands_work_over_ssh(lab, subject, tmp_path):
    lines = "a line of input\n" * 100_000
    assert lab.run("agent", "exec", subject.name, "--", "cat", input=lines).stdout == lines
    (tmp_path / "tree/d").mkdir(parents=True)
    (tmp_path / "tree/d/file").write_text(lines)
    lab.run("agent", "cp", tmp_path / "tree", f"{subject.name}:/data")
    lab.run("agent", "cp", f"{subject.name}:/data/tree", tmp_path / "back")
    assert (tmp_path / "back/d/file").read_text() == lines
    with lab.start("agent", "port-forward", subject.name, "0:8080") as forward:
        try:
            url = f"http://{forward.stdout.readline().split()[0]}"
            for _ in range(2):
                with urllib.request.urlopen(url, timeout=120) as reply:
                    assert b"memory" in reply.read()
                subject.sleep()
        finally:
            forward.terminate()
    typed = "sleep 20; echo 'echo $((6*7)); exit 5'; sleep 20"
    shell = f"{lab.program} agent shell {subject.name} -f {lab.directory}"
    done = subprocess.run(
        f"({typed}) | script -qec '{shell}' /dev/null", shell=True, capture_output=True
    )
    assert (done.returncode, b"42\r" in done.stdout) == (5, True), done


@pytest.mark.full
@pytest.mark.needs("workspace")
def test_a_program_for_e2b_installs_a_package_and_its_server_outlasts_a_pause(host, client):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as files:
        files.write(workspaces.DEV_SERVER, "devserver.py")
        files.writestr(
            "devserver-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: devserver\nVersion: 1\n"
        )
        files.writestr("devserver-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("devserver-1.dist-info/RECORD", "")
    try:
        host.sh(MIRROR, input=base64.b64encode(wheel.getvalue()).decode())
        env = e2b.environment(client.url, TOKEN) | {"SSL_CERT_FILE": client.ca}
        e2b.run_python(CODING_AGENT, env, f"{MIRROR_ADDRESS}:{MIRROR_PORT}")
    finally:
        host.sh("systemctl stop lab-mirror; ip link del mirror; ip netns del mirror; true")
    assert list(client.instances(agent="base")) == []


@pytest.mark.full
@pytest.mark.needs("workspace")
def test_a_waiting_command_keeps_it_awake_and_an_idle_websocket_does_not(host, client, create):
    place = client.workspace(box := create("dozer"), "user")
    place.write("devserver.py", workspaces.DEV_SERVER.read_bytes())
    text_until(place.output(place.start("python3 devserver.py 8000", keep_awake=False)), b"\n")
    waiting = place.start("sleep 15")
    generation = client.get(box).generation
    assert list(place.output(waiting))[-1].exit.status == 0
    assert client.get(box).generation == generation

    async def talk():
        url, trust = place.port_url(8000) + "echo", ssl.create_default_context(cafile=client.ca)
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as session,
            session.ws_connect(url, ssl=trust, heartbeat=3) as line,
        ):
            for disturb in (lambda: None, host.restart_scheduler):
                echo = asyncio.create_task(line.receive_str())
                await asyncio.to_thread(eventually, lambda: client.get(box).state == "asleep", 120)
                await asyncio.to_thread(disturb)
                await line.send_str("again")
                assert await echo == "again"

    asyncio.run(asyncio.wait_for(talk(), 400))


@pytest.mark.full
@pytest.mark.needs("workspace")
def test_risky_commands_are_undone_reviewed_and_approved(host, client, create):
    place = client.workspace(box := create("guarded"))
    place.write("/data/work", "kept")
    assert place.run("rm /data/work").exit.status == 0
    client.restore(box, client.checkpoints(box)[-1])
    assert place.read("/data/work") == b"kept"
    eventually(lambda: all(each.exit for each in place.processes()), 60)
    with contextlib.suppress(ApiError):  # Its stream breaks if the rollback comes after its start.
        assert place.run("touch /etc/planted").exit.error
    eventually(lambda: client.actions(box)[0].state == "rolled_back", 60)
    assert place.run("ls /etc/planted /data/work").stdout == b"/data/work\n"
    agent = host.agent(f"demo/guarded/{box.key}")
    writing = in_background(place.write, "/root/.ssh/authorized_keys", "key")
    action = lab_services.awaiting(agent)
    eventually(lambda: client.get(box).state == "asleep", 120)
    lab_services.decide(host, action)
    assert writing.result(120).size == 3


@pytest.mark.full
@pytest.mark.needs("workspace")
def test_a_full_disk_refuses_an_upload_and_keeps_the_old_file(client, create):
    place = client.workspace(create("base"))
    place.write("/data/file", "old")
    place.run("fallocate -l $(($(stat -f -c '%f*%S' /data) - 24000000)) /data/ballast")
    with pytest.raises(ApiError, match="507 full"):
        place.write("/data/file", bytes(2**25))
    assert place.run("cat /data/file; ls -A /data").stdout == b"oldballast\nfile\n"


@pytest.mark.full
@pytest.mark.needs("chat")
def test_an_agent_with_a_heap_is_forked_from_a_checkpoint_and_worked_in(client, agents):
    ann = agents("demo/chat/ann")
    ann.host.client.request(ann.name, "GET", "/").read()
    place = client.workspace(ann.info.id)
    hog = "heap = bytes(range(256)) * 2**18; print(); input(); print(sum(heap[::4097]))"
    process = place.start(["python3", "-uc", hog], stdin=True)
    text_until(place.output(process), b"\n")
    saved = client.checkpoint(ann.info.id)
    place.signal(process, 9)
    copy = client.workspace(client.fork(ann.info.id, saved))
    copy.send(process, "\n")
    expected = sum((bytes(range(256)) * 2**18)[::4097])
    assert text_until(copy.output(process), b"%d\n" % expected)
    assert copy.call(8080, "/openapi.json").json()["openapi"]
