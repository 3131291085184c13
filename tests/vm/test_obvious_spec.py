"""An unmodified agent under the defaults keeps its users' data and finishes its work."""

import contextlib
import http.server
import threading
import time

import pytest

from fleetspec.contract import control
from tests.support import lab_stores
from tests.support.waiting import eventually
from tests.vm.parts import assistant

pytestmark = [pytest.mark.full, pytest.mark.needs("assistant")]

ANN = "demo/assistant/ann@example.com"
# Longer than the default `idle_after`, which is 30 s.
RESEARCH_SECONDS = 45


@contextlib.contextmanager
def slow_api(lab):
    """Gives an event that is set once the API has replied."""
    replied = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(RESEARCH_SECONDS)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"the findings")
            replied.set()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with lab_stores.relayed(lab, {assistant.RESEARCH_PORT: server.server_port}):
                yield replied
        finally:
            server.shutdown()


def test_a_conversation_outlasts_a_sleep_new_code_and_a_rotated_secret(lab, app, agents):
    ann = agents(ANN)
    version, key = app.ask(ANN, "/chat", "hello")["version"], lab.directory / "secrets/api-key"
    ann.sleep()
    woken = app.ask(ANN, "/chat", "again")
    assert woken["heard"] == woken["messages"] == ["hello", "again"]
    assert (woken["version"], woken["key"]) == (version, key.read_text())
    ann.sleep()

    assistant.write_image(lab, version=version + 1)
    key.write_text(f"planted-api-key-{version + 1}")
    lab.run("lock", "--update", "assistant")
    assert "restart demo/assistant" in lab.run("apply", "--yes").stdout
    with app.send(ANN, "/chat") as reply:
        assert "restarted" in reply.headers[control.NOTICE_HEADER]
    assert app.ask(ANN, "/chat") == {
        "version": version + 1,
        "key": f"planted-api-key-{version + 1}",
        "heard": [],
        "messages": ["hello", "again", f"version {version} stopped"],
    }
    assert [each.reason for each in ann.checkpoints()] == ["restart"]
    assert lab.run("plan", "--check").returncode == 0


def test_a_background_job_finishes_before_its_agent_sleeps(lab, app, agents):
    bob = agents("demo/assistant/bob@example.com")
    with slow_api(lab) as replied:
        app.ask(bob.name, "/jobs", "", status=202)
        assert replied.wait(RESEARCH_SECONDS + 60)
        assert (bob.info.state, bob.info.generation) == ("awake", 1)
        eventually(lambda: app.ask(bob.name, "/chat")["messages"] == ["the findings"])


def test_a_rotated_secret_alone_reaches_the_agent_and_then_it_sleeps_by_itself(lab, app, agents):
    eve = agents("demo/assistant/eve@example.com")
    version = app.ask(eve.name, "/chat", "hello")["version"]
    (lab.directory / "secrets/api-key").write_text("planted-rotated-api-key")
    assert "restart demo/assistant" in lab.run("apply", "--yes").stdout
    state = app.ask(eve.name, "/chat")
    assert state["key"] == "planted-rotated-api-key"
    assert state["messages"] == ["hello", f"version {version} stopped"]
    eventually(lambda: eve.info.state == "asleep", 180)
