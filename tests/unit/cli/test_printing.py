import time

import pytest

from fleetspec.cli import display
from fleetspec.errors import UsageError
from tests.support.command import fleetspec

NOON = 1_798_200_000


@pytest.mark.parametrize(
    "text",
    ["2026-12-25T12:00:00Z", "2026-12-25 12:00", "2026-12-25T13:00+01:00", " 2026-12-25 12:00 UTC"],
)
def test_a_time_is_utc_unless_it_says_otherwise(text):
    assert display.parse_moment(text, "--since") == NOON
    assert display.moment(NOON) == "2026-12-25T12:00:00Z"


@pytest.mark.parametrize("text", ["2h", "2h ago", "120m"])
def test_a_duration_is_that_long_ago(text):
    before = time.time()
    assert before <= display.parse_moment(text, "--since") + 7200 <= time.time()


@pytest.mark.parametrize("text", ["01/02/2026", "yesterday", "", "30"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(UsageError, match=r"--before: .* is not a time"):
        display.parse_moment(text, "--before")


def test_text_keeps_its_layout_and_joiners_but_cannot_control_the_terminal():
    assert display.inert("a\tb\u200d\n\x1b[2J\r\x9b\u202ec") == "a\tb\u200d\n [2J   c"


def test_a_table_cell_cannot_move_the_cursor_or_start_a_row(capsys):
    display.print_table(("A", "B"), [("x\x1b[2J\ny", "")])
    assert capsys.readouterr().out == "A        B\nx [2J y  -\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("snapshot restore demo/notes", "either a checkpoint's NAME or --before"),
        ("audit --outcome good", "write ok or failed"),
        ("agent call demo/notes / -H nocolon", "Name: value"),
    ],
)
def test_a_bad_command_line_is_refused_before_any_connection(words, said):
    result = fleetspec(*words.split(), check=False)
    assert (result.returncode, said in result.stderr) == (2, True)
