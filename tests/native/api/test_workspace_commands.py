"""`agent exec`, `shell`, `cp` and `port-forward`, with an admin's token."""

import contextlib
import fcntl
import json
import os
import pty
import random
import select
import signal
import struct
import subprocess
import sys
import termios
import urllib.request

import pytest

from fleetspec.contract import control
from tests.support import command, workspaces
from tests.support.live_fleet import token
from tests.support.shop import create, keys_on


@pytest.fixture
def name(fleet):
    create(fleet)
    return f"sales/notes/{keys_on(fleet, 'beta')[0]}"


@pytest.fixture
def begin(fleet, tmp_path):
    (here := tmp_path / "local").mkdir()

    def begin(*words, who="ADMIN", **streams):
        env = os.environ | {"FLEETSPEC_URL": fleet.host.url, "FLEETSPEC_TOKEN": token(who)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        program = [command.PROGRAM, "agent", *map(str, words)]
        return subprocess.Popen(program, env=env, cwd=here, **pipes | streams)

    begin.directory = here
    return begin


@pytest.fixture
def run(begin):
    def run(*words, input=b"", status=0, **options):
        out, err = (process := begin(*words, **options)).communicate(input, timeout=120)
        assert process.returncode == status and b"Traceback" not in err, err
        return out if not status else err.decode()

    return run


def tree(top):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode & 0o7777, path.is_file() and path.read_bytes()

    return {str(path.relative_to(top)): describe(path) for path in top.rglob("*")}


def test_exec_takes_input_and_cuts_no_output(run, name, guest):
    data = random.Random(1).randbytes(3 * 2**20)
    assert run("exec", name, "--", "cat", input=data) == data
    assert run("exec", "-n", name, "--", "cat", input=b"unread") == b""
    assert "\x1b" not in run(
        "exec", name, "--", "sh", "-c", "printf '\\033c' >&2; exit 3", status=3
    )
    assert "cannot run nope" in run("exec", name, "--", "nope", status=127)
    assert "killed after 1s" in run("exec", name, "--timeout=1", "--", "sleep", "60", status=1)
    assert "role `admin`" in run("exec", name, "--", "true", who="OPERATOR", status=1)
    assert "no such instance" in run("exec", f"{name}-typo", "--", "true", status=1)


def test_exec_still_works_in_an_old_guest(fleet, run):
    fleet.guests.revision = 1
    fleet.ok("POST", "/instances", {"agent": "clerk", "key": "1"})
    assert run("exec", "sales/clerk/1", "--", "echo", "hi") == b"hi\n"
    assert "agent upgrade" in run("cp", "sales/clerk/1:/x", ".", status=1)


def test_cp_copies_a_tree_both_ways(begin, run, name, guest):
    source = begin.directory / "src"
    (source / "deep/empty").mkdir(parents=True)
    (source / os.fsdecode(b"odd \xff\n-name")).write_bytes(random.Random(2).randbytes(2**20 + 1))
    (source / "deep/run.sh").touch(0o755)
    (source / "link").symlink_to("/etc/hostname")
    run("cp", "src", f"{name}:")
    assert tree(guest.home / "src") == tree(source)
    (guest.home / "src/deep/run.sh").chmod(0o4755)
    run("cp", f"{name}:{guest.home}/src", "back")
    assert tree(begin.directory / "back") == tree(source)
    os.mkfifo(guest.home / "src/pipe")
    assert "src/pipe" in run("cp", f"{name}:src", "back", status=1)
    assert tree(begin.directory / "back/src") == tree(source)
    assert "No such file" in run("cp", f"{name}:missing", ".", status=1)
    assert "one local path" in run("cp", "a", "b", status=2)


def entry(path, kind="file", **more):
    fields = {"size": 1, "mode": 0o777, "owner": "", "group": "", "modified": 0, "attributes": {}}
    return {"path": path, "type": kind, **fields, **more}


@pytest.mark.parametrize(
    "attack",
    ["dots", "absolute", "link and directory", "link and file", "endless", "huge", "short"],
)
def test_a_hostile_guest_cannot_make_cp_write_outside(begin, run, name, tmp_path, attack):
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("safe")

    def link(target):
        return entry("/d/x", "link", link={"text": str(target), "path": ""})

    listed = {
        "dots": [entry("/d/../../outside/victim")],
        "absolute": [entry(f"{outside}/victim")],
        "link and directory": [link(outside), entry("/d/x", "directory")],
        "link and file": [link(outside / "victim"), entry("/d/x")],
    }.get(attack, [entry("/d/x")])

    def answer(request, line):
        path = request["path"]
        if request["op"] == "stat":
            line.send({"result": entry(path, "directory")})
        elif request["op"] == "list":
            own = [entry(f"{path}/d", "directory")] if attack == "endless" else listed
            line.send({"result": {"entries": own if path != "/d/x" else [entry("/d/x/victim")]}})
        else:
            length = {"huge": 2**60, "short": 5}.get(attack)
            line.send({"result": entry(path)}, b"evil", length=length)

    with workspaces.hostile(answer):
        run("cp", f"{name}:/d", "copy", status=int(attack != "link and file"))
    assert tree(outside) == {"victim": (0o644, b"safe")}
    files = [
        path for path in begin.directory.rglob("*") if path.is_file() and not path.is_symlink()
    ]
    assert [path.name for path in files] == ["x"] * (attack == "link and file")


def test_exec_ends_though_its_guest_never_stops(run, name):
    def answer(request, line):
        batch = {"cursor": "0:1", "dropped": 0, "runs": [["stdout", 1]], "exit": None, "pid": 1}
        process = {"id": "", "state": "running", "command": [], "env": {}, "cwd": "", "tag": None}
        line.send({"result": batch | process | {"terminal": False, "created": 0}}, b"y")

    with workspaces.hostile(answer):
        assert "killed after 1s" in run("exec", "-n", name, "--timeout=1", "--", "x", status=1)


def test_a_shell_has_this_terminals_size_and_goes_on_after_a_sleep(
    fleet, begin, run, name, guest, monkeypatch
):
    (ours, theirs), poll = pty.openpty(), select.poll()
    poll.register(ours, select.POLLIN)
    for stale in ("LINES", "COLUMNS"):
        monkeypatch.setenv(stale, "20")

    def expect(text, screen=b""):
        while text not in screen:
            assert poll.poll(60_000), screen
            screen += os.read(ours, 4096)

    with begin("shell", name, stdin=theirs, stdout=theirs) as shell:
        try:
            expect(b"# ")
            for rows in (31, 47):
                fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, 99, 0, 0))
                shell.send_signal(signal.SIGWINCH)
                os.write(
                    ours, b'until [ "$(stty size)" = "%d 99" ]; do :; done; echo $((6*7))\r' % rows
                )
                expect(b"42\r\n")
                assert fleet.hosts["beta"].call(control.SLEEP, instance=name).state == "asleep"
            os.write(ours, b"exit 5\r")
            assert shell.wait(60) == 5
        finally:
            shell.kill()
    assert termios.tcgetattr(theirs)[3] & termios.ICANON
    assert "needs a terminal" in run("shell", name, status=2)
    os.close(ours), os.close(theirs)


def test_port_forward_reaches_a_server_on_loopback(fleet, begin, run, name, guest):
    with contextlib.ExitStack() as stack:
        serving = ["exec", "-n", name, "--", sys.executable, workspaces.DEV_SERVER, 0]
        stack.callback((server := stack.enter_context(begin(*serving))).kill)
        port = int(server.stdout.readline().split()[-1])
        stack.callback(
            (forward := stack.enter_context(begin("port-forward", name, f"0:{port}"))).kill
        )
        url = f"http://{forward.stdout.readline().split()[0].decode()}"
        data = random.Random(3).randbytes(3 * 2**20)
        urllib.request.urlopen(urllib.request.Request(url, data, method="PUT"), timeout=60).close()
        with urllib.request.urlopen(f"{url}/file", timeout=60) as reply:
            assert reply.read() == data
        with urllib.request.urlopen(url, timeout=60) as reply:
            assert json.load(reply)["served"] == 1
        forward.send_signal(signal.SIGINT)
        assert forward.wait(30) == 0
    assert "not a port" in run("port-forward", name, "80:x", status=2)
