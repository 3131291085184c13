"""An agent's output, from the guest's buffer through the host's log to `agent logs`."""

import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.cli import diagnosis, display
from fleetspec.client import owners
from fleetspec.guest.log import Log
from fleetspec.scheduler.system.agent_log import AgentLog
from tests.support.specs import TEXT, run, write


@pytest.fixture
def log(tmp_path, monkeypatch):
    """The log of the instance that the commands ask for."""
    log = AgentLog(write(tmp_path, TEXT))
    client = SimpleNamespace(call=lambda _, query, timeout: log.read(query.after))
    monkeypatch.setattr(owners, "ask_owner", lambda fleet, name, ask: ask(client))
    monkeypatch.setattr(display, "write_output", lambda output: print(output.decode(), end=""))
    monkeypatch.chdir(tmp_path)
    log.path.write_text("from the first release\n")
    log.append("\x1e60.000 one\ntw")
    log.append("o\n\x1e120.000 three")
    return log


def logs(*options):
    return run("agent", "logs", "sales/clerk", *options).stdout


@given(st.text(st.sampled_from("aé\n漢")), st.integers(1, 9))
def test_output_is_unchanged_however_the_pipe_splits_it(tmp_path_factory, text, size):
    buffer, log, output = Log(), AgentLog(tmp_path_factory.mktemp("log")), text.encode()
    for start in range(0, len(output), size):
        buffer.add(output[start : start + size])
    log.append(buffer.take())
    assert log.read().text == text
    assert all(log.read().times)


def test_each_line_has_the_time_at_which_it_began(log):
    assert logs().splitlines() == [
        "-                    from the first release",
        "1970-01-01T00:01:00Z one",
        "1970-01-01T00:01:00Z two",
        "1970-01-01T00:02:00Z three",
    ]
    assert logs("--no-times", "-n", "2") == "two\nthree"
    found = json.loads(logs("--since", "1970-01-01T00:01:30Z", "--json"))
    assert (found["text"], found["lines"]) == ("three", [{"at": 120, "text": "three"}])


def test_following_misses_and_repeats_nothing_across_a_rotation(log, monkeypatch):
    later = [" and more\n", "", "x" * 2**20, "", "\nlast\n"]

    def sleep(_):
        if not later:
            raise KeyboardInterrupt
        log.append(later.pop(0))

    monkeypatch.setattr(diagnosis, "time", SimpleNamespace(sleep=sleep, time=time.time))
    followed = logs("--follow", "--no-times", "-n", "1")
    assert followed.replace("x" * 2**20, "X") == "three and more\nX\nlast\n"
