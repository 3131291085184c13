"""Traces, as the format has them and as spreadsheets save them."""

import contextlib
import csv
import io
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.errors import UsageError
from fleetspec.simulate import trace
from fleetspec.simulate.cycles import Cycle
from fleetspec.simulate.trace import Span

HEADER = "agent,start_s,end_s,state\n"
PLAIN = HEADER + "zoé,0,1.5,working\nzoé,1.5,1234.25,waiting\nb,7,8,working\n"
MEANT = {
    "zoé": [Span(0, 1.5, "working"), Span(1.5, 1234.25, "waiting")],
    "b": [Span(7, 8, "working")],
}
GERMAN = PLAIN.replace(",", ";").replace(".", ",")


def parsed(text, decimal=None):
    found = trace.parse(text if isinstance(text, bytes) else text.encode(), "t.csv", decimal)
    return {agent: sorted(spans) for agent, spans in found.spans.items()}


SAVED = {
    "plain": PLAIN,
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234", "1.234"),
    "spaced thousands": GERMAN.replace("1234", "1\u202f234"),
    "quoted thousands": PLAIN.replace("1234.25", '"1,234.25"'),
    "quoted commas": PLAIN.replace("1234.25", '"1234,25"').replace("1.5", '"1,5"'),
    "scientific": PLAIN.replace("1234.25", "1.23425E+03"),
    "title": 'sep=;\n"Activity, by agent";;;\n;;;\n' + GERMAN + ";;;\n\n",
    "typed": PLAIN.replace(",", " , ").replace("working", "Working").replace("_s", " (s)"),
    "more columns": "".join(f",{line},note\n" for line in PLAIN.splitlines()),
    "two files joined": PLAIN.replace("b,7", "# the second day\n\ufeff" + HEADER + "b,7"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_trace_means_the_same_however_it_was_saved(way):
    assert parsed(SAVED[way]) == MEANT


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "t.csv:1: there is no header"),
        ("a,0,1,working\n", "t.csv:1: there is no header"),
        ("title\nagent,start_s,end_s\n", "t.csv:2: the header has no `state`"),
        ("agent,start_s,start,end_s,state\n", "`start_s` heads two columns"),
        (HEADER, "t.csv:1: no row follows"),
        (HEADER + "a,0,5,1,5,working\n", "t.csv:2: this row has 6 cells .* decimal comma"),
        (HEADER + "\na,5,1,working\n", "t.csv:3: it ends at 1, before it starts at 5"),
        (HEADER + "a,0,1,idle\n", "`idle` in `state` is neither"),
        (HEADER + "a,0,1\n", "`state` is empty"),
        (HEADER + ",0,1,working\n", "`agent` is empty"),
        (HEADER + "a,0,,working\n", "`end_s` is empty"),
        (HEADER + "a,0,nan,working\n", "`nan` in `end_s` is not a number"),
        (HEADER + "a,-1,0,working\n", "not a number of seconds from 0"),
        (HEADER + "a,0:00:01,0:00:02,working\n", "not a number of seconds"),
        (HEADER + "a,1800000000000,1800000000001,working\n", "write times in seconds"),
        (HEADER + 'a,0,1,working\n"b,1,2,working\nc,1,2,working\n', "t.csv:3: this row is not CSV"),
        (GERMAN + "b;9.5;10;working\n", "t.csv:5: `9.5` .* does not fit the decimal comma"),
        (b"PK\x03\x04\x14\x00", "it is a workbook"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(text, said):
    with pytest.raises(UsageError, match=said):
        parsed(text)


def test_a_number_with_two_meanings_is_not_guessed():
    text = "agent;start_s;end_s;state\na;0;1.234;working\n"
    with pytest.raises(UsageError, match=r"t.csv:2: `1.234` may be 1.234 or 1234; add --decimal"):
        parsed(text)
    assert [parsed(text, mark)["a"][0].end for mark in ("point", "comma")] == [1.234, 1234]
    assert parsed(text + "b;0;0,5;working\n")["a"][0].end == 1234
    assert parsed(text.replace(";", ","))["a"][0].end == 1.234


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(UsageError, match="larger than 128MiB"):
        trace.read(tmp_path / "huge.csv")


ROWS = st.tuples(
    st.text('ab,;"é <', min_size=1).map(lambda name: " ".join(name.split())).filter(bool),
    st.integers(0, 10**8),
    st.integers(0, 10**6),
    st.sampled_from(["working", "waiting"]),
)


@given(st.lists(ROWS, min_size=1), st.sampled_from(",;\t|"), st.sampled_from(".,"), st.integers())
def test_separators_marks_and_order_change_nothing(rows, separator, mark, seed):
    meant, lines = {}, []
    for agent, start, length, state in rows:
        span = Span(start / 100, (start + length) / 100, state)
        meant[agent] = sorted([*meant.get(agent, ()), span])
        lines.append([agent, *(f"{time:.2f}".replace(".", mark) for time in span[:2]), state])
    random.Random(seed).shuffle(lines)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([trace.COLUMNS, *lines])
    assert parsed(text.getvalue()) == meant


@given(st.integers(0, len(PLAIN)), st.binary(max_size=12))
def test_damage_is_read_or_refused(place, noise):
    data = PLAIN.encode()
    with contextlib.suppress(UsageError):
        spans = parsed(data[:place] + noise + data[place:]).values()
        assert all(0 <= span.start <= span.end for own in spans for span in own)


MEASURED = "agent,start_s,end_s,state,cycle_cost_s,wake_delay_s\n"


def test_a_measured_cycle_is_written_and_read_for_each_agent():
    written = trace.Trace(MEANT, {"zoé": Cycle(31.5, 9.25)})
    text = "".join(f"{','.join(cells)}\n" for cells in trace.lines(written))
    for saved in (text, text.replace(",", ";").replace(".", ",")):
        assert trace.parse(saved.encode(), "t.csv", "comma" if ";" in saved else None) == written


def test_joined_traces_give_the_mean_cycle_and_half_of_it_is_the_wake():
    text = MEASURED + "a,0,1,working,4,1\n" + MEASURED + "a,5,6,working,6,\n"
    assert trace.parse(text.encode(), "t.csv").cycles == {"a": Cycle(5, 2)}


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        ("slow,1", "`slow` in `cycle_cost_s` is not a number"),
        (",1", "`cycle_cost_s` is empty"),
        ("2,3", "`wake_delay_s` is 3, more than the 2"),
    ],
)
def test_a_bad_cycle_is_refused_with_its_line(cells, said):
    with pytest.raises(UsageError, match=f"t.csv:2: {said}"):
        parsed(f"{MEASURED}a,0,1,working,{cells}\n")


@pytest.mark.parametrize(("name", "encoding"), [("M\u00fcller", "cp1252"), ("\u042f", "cp1251")])
def test_a_code_page_is_refused_with_advice(name, encoding):
    with pytest.raises(UsageError, match=r"t\.csv:3: .*CSV UTF-8"):
        parsed(f"{HEADER}a,0,1,working\n{name},0,5,working\n".encode(encoding))


@pytest.mark.parametrize(
    "name", ["zo\u00e9\u00a0b", "zo\u00e9  b", "zoe\u0301 b", "zo\u00e9 b\u200b"]
)
def test_names_that_look_alike_are_one_agent(name):
    assert list(parsed(f"{HEADER}{name},0,5,working\nzo\u00e9 b,7,8,working\n")) == ["zo\u00e9 b"]
