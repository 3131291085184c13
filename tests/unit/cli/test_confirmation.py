import os
import pty
import sys

import pytest

from fleetspec.cli import queries
from fleetspec.errors import FleetspecError, UsageError


@pytest.fixture
def type_answer(monkeypatch):
    keyboard, terminal = pty.openpty()
    with open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda answer: os.write(keyboard, answer)
    os.close(keyboard)


@pytest.mark.parametrize("answer", [b"y\n", b" YES \n"])
def test_the_question_goes_to_stderr_and_yes_goes_on(type_answer, capsys, answer):
    type_answer(answer)
    queries.confirm("Erase it?")
    assert capsys.readouterr() == ("", "Erase it? [y/N]: ")


@pytest.mark.parametrize("answer", [b"\n", b"no\n", b"\x04"])
def test_any_other_answer_ends_the_command(type_answer, answer):
    type_answer(answer)
    with pytest.raises(FleetspecError, match="Nothing was changed"):
        queries.confirm("Erase it?")


def test_without_a_terminal_only_the_flag_confirms(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    queries.confirm("Erase it?", yes=True)
    with pytest.raises(UsageError, match="add --yes"):
        queries.confirm("Erase it?")
