"""What the host repeats of a guest's failure."""

import pytest

from fleetspec.scheduler.lifecycle import agent_output

WORDS = "ann@shop.example has the password hunter2"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("the quiesce hook ended with status 2: {}", "the quiesce hook ended with status 2"),
        ("the verify callback failed: KeyError: {}", "the verify callback failed"),
        ("the verify callback failed: it returned False{}", "the verify callback failed"),
        ("port 80 does not answer: timed out; its last output: {}", "port 80 does not answer"),
        ("GET /up gave 'HTTP/1.1 500 {}'", "its `health` path gave status 500"),
        ("GET /up gave '{}'", "its `health` path gave no HTTP reply"),
        ("{}", "the guest reported a failure"),
    ],
)
def test_a_cause_repeats_nothing_that_the_agent_said(failure, cause):
    assert agent_output.cause_of(failure.format(WORDS)) == cause


def test_an_old_snapshots_note_loses_the_hooks_output():
    note = agent_output.stored_note(f"the quiesce callback failed: {WORDS}")
    assert note == "the quiesce callback failed"
    assert agent_output.stored_note("2 requests were still open") == "2 requests were still open"
