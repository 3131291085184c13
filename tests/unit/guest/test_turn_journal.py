"""The journal from which an adapter finishes a turn. SystemExit stands in for a crash."""

import asyncio

import pytest

from fleetspec.guest.adapters import journal, saved
from fleetspec.guest.adapters.journal import Journal, JournaledTurns, ModelStep


@pytest.fixture(autouse=True)
def no_ledger(monkeypatch):
    """The gate then lets every call run, as it does for a `low` tool."""
    monkeypatch.delenv("FLEETSPEC_GATEWAY_URL", raising=False)
    monkeypatch.setenv("FLEETSPEC_UNGATED", "1")


def test_a_tool_that_the_ledger_does_not_keep_is_not_repeated(tmp_path):
    runs = []

    async def work():
        runs.append(len(runs))
        if len(runs) == 2:
            raise SystemExit
        return f"run {len(runs)}", False

    async def three_equal_calls():
        return [await journal.run_tool("search", {}, work, None) for _ in range(3)]

    with pytest.raises(SystemExit), Journal.create(tmp_path).running():
        asyncio.run(three_equal_calls())
    outcomes = []
    for turn in Journal.unfinished(tmp_path):
        with turn.running():
            outcomes += [text for text, _ in asyncio.run(three_equal_calls())]
    first, second, third = outcomes
    assert (first, third) == ("run 1", "run 3") and "may or may not have happened" in second
    assert not list(tmp_path.iterdir())


def test_replies_replay_in_order_despite_a_failed_call_and_a_torn_line(tmp_path):
    turn = Journal.create(tmp_path)
    with pytest.raises(SystemExit), turn.running():
        ModelStep("clerk")  # this call fails, so it records nothing
        ModelStep("clerk").record("one")
        raise SystemExit
    with turn.path.open("ab") as file:
        file.write(b'["half')
    for expected in (["one", None], ["one", "two"]):
        unfinished = Journal.unfinished(tmp_path)
        with pytest.raises(SystemExit), next(unfinished).running():
            steps = [ModelStep("clerk"), ModelStep("clerk")]
            assert [step.recorded for step in steps] == expected
            steps[1].record("two")
            raise SystemExit


def test_a_running_turn_is_not_taken_for_an_unfinished_one(tmp_path):
    with Journal.create(tmp_path).running():
        assert not list(Journal.unfinished(tmp_path))


def test_a_turn_whose_state_was_saved_does_not_run_again(tmp_path):
    state_file, prompts = tmp_path / "state", []
    turn = Journal.create(tmp_path / "state.turns", prompt="old", state=None)
    with pytest.raises(SystemExit), turn.running():
        saved.save(state_file, ["old"])
        raise SystemExit

    async def load(state):
        prompts.extend(state)

    async def run(prompt):
        prompts.append(prompt)
        return "reply", prompts

    assert asyncio.run(JournaledTurns(state_file, load, run).run("new")) == "reply"
    assert saved.load(state_file) == ["old", "new"]
