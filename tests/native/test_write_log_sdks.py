"""Real agents in Python and Node, the real supervisor, and a stand-in for the host's log."""

import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import pytest

from fleetspec.contract import write_log as contract
from fleetspec.guest import image, processes, supervisor, write_log
from tests.native.test_supervisor import guest  # noqa: F401 (a fixture)
from tests.support import operator_tools
from tests.support.command import CHECKOUT
from tests.support.waiting import eventually

PYTHON = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from fleetspec.guest import sdk

sdk.DIRECTORY, replayed = os.getcwd(), []
if "callback" in sys.argv:
    sdk.replay(lambda logged: replayed.append([logged.index, logged.entry]))

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        entry = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            said = {"index": sdk.append(entry)} if entry else {"replayed": replayed}
        except sdk.NotAppended as error:
            said = {"error": str(error)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(said).encode())

ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
NODE = """
const sdk = require("./sdk.js"), replayed = [];
sdk.replay(async ({ index, entry }) => replayed.push([index, entry]));
require("node:http").createServer(async (request, reply) => {
  const entry = await require("node:stream/consumers").json(request).catch(() => null);
  const failed = (error) => ({ error: error.message });
  const appended = () => sdk.append(entry).then((index) => ({ index }), failed);
  reply.end(JSON.stringify(entry ? await appended() : { replayed }));
}).listen(process.env.PORT, "127.0.0.1");
"""


class Logged:
    """An agent with a write log, whose host answers with two entries to a page."""

    def __init__(self, guest, monkeypatch):  # noqa: F811
        self.guest, self.entries, self.requests = guest, [], []
        self.is_up, self.saved, self._answered = True, 0, {}
        monkeypatch.setattr(supervisor, "SHARED", guest.shared)
        monkeypatch.setattr(write_log, "_REPEAT_SECONDS", 0.05)
        monkeypatch.setattr(processes, "freeze", lambda: None)
        monkeypatch.setattr(os, "sync", lambda: None)
        monkeypatch.setattr(guest.supervisor.channel, "tell", self._hear)

    def start(self, language, *words, **hooks):
        shared = self.guest.shared
        if language == "node":
            sdk = (CHECKOUT / "src/fleetspec/guest/node/fleetspec-guest/index.js").read_text()
            (shared / "sdk.js").write_text(sdk.replace('"/run/fleetspec"', json.dumps(str(shared))))
            command = [str(operator_tools.program("node")), "-e", NODE]
        else:
            command = [sys.executable, "-c", PYTHON, *words]
        self.guest.hand_over("start")
        program = image.Program(command, {"PORT": str(self.guest.port)}, "/", image.User())
        self.guest._patch(image, "program", lambda _: program)
        boot = {"image": "", "env": {contract.VARIABLE: "1"}, "port": self.guest.port}
        self.guest.call("prepare", boot=boot, persist=None, identity=None)
        return self.guest.call("release", hooks=hooks, health=None)["failure"]

    def send(self, entry):
        url = f"http://127.0.0.1:{self.guest.port}/"
        with build_opener(ProxyHandler({})).open(url, json.dumps(entry).encode()) as reply:
            return json.load(reply)

    def _hear(self, kind, generation, request):
        assert (kind, generation) == (contract.MESSAGE, self.guest.generation)
        self.requests.append(request)
        if self.is_up and request["id"] not in self._answered:
            after = self.saved if request["after"] is None else request["after"]
            self.entries += request["entries"]
            owed = [] if request["entries"] else list(enumerate(self.entries, 1))[after:][:2]
            self._answered[request["id"]] = {
                "id": request["id"],
                "index": owed[-1][0] if owed else len(self.entries),
                "entries": [{"index": index, "time": 1.5, "entry": text} for index, text in owed],
                "error": None,
            }
        if self.is_up:
            reply = self._answered[request["id"]]
            threading.Thread(target=lambda: self.guest.call("log_reply", **reply)).start()


@pytest.fixture
def agent(guest, monkeypatch):  # noqa: F811
    yield Logged(guest, monkeypatch)
    guest.supervisor._write_log.listener.shutdown(socket.SHUT_RDWR)
    guest.supervisor._write_log.listener.close()


@pytest.mark.parametrize("language", ["python", "node"])
def test_entries_are_appended_and_a_new_process_gets_the_later_ones_in_order(agent, language):
    assert agent.start(language, "callback") is None
    entries = [{"text": 'a "quoted"\nline \u2028 é'}, [1, 2], "three", 4]
    assert [agent.send(each) for each in entries] == [{"index": n} for n in (1, 2, 3, 4)]
    assert "at most 262144 bytes" in agent.send("x" * 2**18)["error"]
    assert "at most 262144 bytes" in agent.send("x" * 2**21)["error"]
    agent.saved = 1
    os.kill(agent.guest.started[-1].pid, signal.SIGKILL)
    eventually(agent.guest.supervisor._crashes.needs_attention)
    agent.guest.release()
    assert agent.send(None) == {"replayed": [[n, entries[n - 1]] for n in (2, 3, 4)]}
    assert agent.guest.call("freeze", quiesce=[])["log_index"] == 4


def test_a_hook_reads_the_entries_from_a_file_and_its_failure_holds_the_agent(agent):
    agent.entries = ['"a"', '"b"', '"c"']
    assert "the replay hook ended with status 1" in agent.start("python", replay=["false"])
    agent.guest.hand_over("wake")
    agent.guest.release(replay=["sh", "-c", "cat replay >> seen"])
    seen = map(json.loads, (agent.guest.shared / "seen").read_text().splitlines())
    assert list(seen) == [{"index": n, "time": 1.5, "entry": e} for n, e in enumerate("abc", 1)]


def test_an_agent_that_cannot_replay_is_not_coherent(agent, monkeypatch):
    monkeypatch.setattr(supervisor, "HOOK_SECONDS", 0.2)
    agent.entries = ['"a"']
    assert "give it a `replay` hook or callback" in agent.start("python")


def test_appends_that_wait_together_are_one_batch_and_outlast_a_sleep(agent):
    agent.start("python", "callback")
    agent.is_up = False
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(agent.send, "first")
        eventually(lambda: agent.requests[-1]["entries"])
        others = [pool.submit(agent.send, f"other {number}") for number in range(5)]
        eventually(lambda: len(agent.guest.supervisor._write_log._waiting) == 5)
        assert agent.guest.call("freeze", quiesce=[])["log_index"] == 0
        agent.guest.hand_over("wake")
        agent.is_up = True
        agent.guest.release()
    assert first.result() == {"index": 1}
    assert {agent.entries[each.result()["index"] - 1] for each in others} == set(agent.entries[1:])
    assert (len(agent.entries), len(agent.requests[-1]["entries"])) == (6, 5)
    assert agent.send(None) == {"replayed": []}


def test_an_append_that_a_restore_interrupts_fails_and_its_entry_is_replayed_once(agent):
    agent.start("python", "callback")
    agent.is_up = False
    with ThreadPoolExecutor() as pool:
        appending = pool.submit(agent.send, "a")
        eventually(lambda: agent.requests[-1]["entries"])
        agent.guest.call("freeze", quiesce=[])
        agent.entries, agent.is_up = ['"a"'], True
        agent.guest.hand_over("restore")
        agent.guest.release()
    assert "a restore or a crash interrupted it" in appending.result()["error"]
    assert (agent.send(None), agent.entries) == ({"replayed": [[1, "a"]]}, ['"a"'])


@pytest.mark.parametrize(
    "line", [b"nonsense\n", b"[1]\n", b"{}\n", b'{"entry": NaN}\n', b"[" * 9999]
)
def test_a_malformed_line_is_told_what_to_send(agent, line):
    agent.start("python")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(agent.guest.shared / "log"))
        connection.sendall(line)
        connection.shutdown(socket.SHUT_WR)
        assert b"send one line of JSON" in connection.recv(999)
    assert agent.entries == []
