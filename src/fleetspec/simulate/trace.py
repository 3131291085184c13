"""Traces: one row for each span in which an agent was busy, as CSV."""

import csv
import functools
import io
import itertools
import json
import re
import statistics
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fleetspec.contract.metering import ActivityState
from fleetspec.errors import UsageError
from fleetspec.simulate import numbers
from fleetspec.simulate.cycles import Cycle
from fleetspec.spec.problems import shown

COLUMNS = ("agent", "start_s", "end_s", "state")
CYCLE_COLUMNS = ("cycle_cost_s", "wake_delay_s")  # optional: what the agent's host measured
MAX_BYTES = 128 * 2**20
MAX_SECONDS = 10**11

_LINES_BEFORE_HEADER = 50
_SEPARATORS = ",;\t|"
_HEADINGS = {
    spelling.replace("_", ""): name
    for name in (*COLUMNS, *CYCLE_COLUMNS)
    for spelling in (name, name.removesuffix("_s"))
}
_STATES: dict[str, ActivityState] = {"working": "working", "waiting": "waiting"}
_PACKED = {b"PK\x03\x04": "a workbook or an archive", b"\xd0\xcf\x11\xe0": "a workbook"}
_PACKED |= {b"\x1f\x8b": "compressed"}


class Span(NamedTuple):
    start: float
    end: float
    state: ActivityState


class Trace(NamedTuple):
    """The spans and the measured cycles, by agent. Not every agent has a measured cycle."""

    spans: Mapping[str, list[Span]]
    cycles: Mapping[str, Cycle]


class _Table(NamedTuple):
    name: str
    text: str
    separator: str
    header_line: int
    headings: list[str | None]

    def rows(self) -> Iterator[tuple[int, str, str, str, str, str, str]]:
        """Yield each row's line number, and its cells in the order of COLUMNS and CYCLE_COLUMNS."""
        lines = itertools.islice(io.StringIO(self.text, newline=""), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        places, width = [self.headings.index(name) for name in COLUMNS], len(self.headings)
        optional = [self.headings.index(n) if n in self.headings else None for n in CYCLE_COLUMNS]
        line = self.header_line
        try:
            for cells in reader:
                line, start = self.header_line + reader.line_num, line + 1
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise self.error(
                        start,
                        f"this row has {len(cells)} cells and the header {width}; quote any cell "
                        f"that holds a {self.separator!r}, such as a number with a decimal comma",
                    )
                cells += [""] * (width - len(cells))
                agent, begin, end, state = [cells[place].strip() for place in places]
                is_remark = agent.startswith("#") and not (begin and end and state)
                is_empty = not (agent or begin or end or state)
                if not (is_empty or is_remark or _heading(state) == "state"):
                    cost, wake = ["" if at is None else cells[at].strip() for at in optional]
                    yield start, _agent_name(agent), begin, end, state, cost, wake
        except csv.Error as error:
            message = f"this row is not CSV ({error}); close its quotes, or save the file again"
            raise self.error(line + 1, message) from None

    def error(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.name}:{line}: {message}")


def read(path: Path, decimal: numbers.Mark | None = None) -> Trace:
    """Spans stay in the file's order. The path `-` is standard input."""
    name = "(standard input)" if str(path) == "-" else str(path)
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{name}: cannot read it ({error.strerror}); check the path") from None
    return parse(data, name, decimal)


def parse(data: bytes, name: str, decimal: numbers.Mark | None = None) -> Trace:
    table = _find_header(name, _decoded(data, name))
    mark = decimal or _decimal_mark(table)
    trace: dict[str, list[Span]] = defaultdict(list)
    cycles: dict[str, list[Cycle]] = defaultdict(list)
    for line, agent, begin, end, state, cost, wake in table.rows():
        try:
            if not agent:
                raise ValueError("`agent` is empty; name the agent on every row")
            span = Span(_time("start_s", begin, mark), _time("end_s", end, mark), _state(state))
            if span.end < span.start:
                raise ValueError(
                    f"it ends at {end}, before it starts at {begin}; "
                    "`end_s` is a time on the agent's clock, not a length"
                )
            if cost or wake:
                cycles[agent].append(_cycle(cost, wake, mark))
        except ValueError as error:
            raise table.error(line, str(error)) from None
        trace[agent].append(span)
    if not trace:
        raise table.error(table.header_line, "no row follows the header; add one for each span")
    # Traces of several periods may have been joined, each with its own measurement.
    means = {
        agent: Cycle(*(round(statistics.fmean(part), 6) for part in zip(*own, strict=True)))
        for agent, own in cycles.items()
    }
    return Trace(dict(trace), means)


def lines(trace: Trace) -> Iterator[tuple[str, ...]]:
    more = CYCLE_COLUMNS if trace.cycles else ()
    yield (*COLUMNS, *more)
    for agent, spans in sorted(trace.spans.items()):
        cycle = [f"{seconds:.3f}" for seconds in trace.cycles.get(agent, ())] or [""] * len(more)
        yield from ((agent, f"{s.start:.3f}", f"{s.end:.3f}", s.state, *cycle) for s in spans)


def _decoded(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name}: it is larger than {MAX_BYTES >> 20}MiB; take fewer agents")
    for magic, kind in _PACKED.items():
        if data.startswith(magic):
            raise UsageError(f"{name}: it is {kind}; save the trace as plain CSV")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        line = len(re.split(r"\r\n?|\n", before))
        raise UsageError(
            f"{name}:{line}: this line is not UTF-8, and a file does not say which code page it "
            'is in; save it as "CSV UTF-8", or convert it, as in `iconv -f cp1252 -t utf-8`'
        ) from None
    return text.replace("\ufeff", "").replace("\0", "").removesuffix("\x1a")


@functools.lru_cache(maxsize=2**16)
def _agent_name(cell: str) -> str:
    """Normalise a name's spacing, invisible marks and composed accents."""
    visible = re.sub("[\u00ad\u200b\u200e\u200f\u2060]", "", cell)
    return " ".join(unicodedata.normalize("NFC", visible).split())


@functools.lru_cache(maxsize=64)
def _heading(cell: str) -> str | None:
    return _HEADINGS.get(re.sub(r"[\W_]", "", cell.lower()))


def _find_header(name: str, text: str) -> _Table:
    top = itertools.islice(io.StringIO(text[: 2**16], newline=""), _LINES_BEFORE_HEADER + 1)
    tables = [
        _Table(name, text, separator, number, [_heading(cell) for cell in cells])
        for number, line in enumerate(top, start=1)
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    best = max(tables, key=lambda table: len(set(table.headings) - {None}), default=None)
    missing = [column for column in COLUMNS if best is None or column not in best.headings]
    if best is None or len(missing) > 2:
        raise UsageError(f"{name}:1: there is no header; begin with the line {','.join(COLUMNS)}")
    if missing:
        message = f"the header has no `{missing[0]}`; it needs {', '.join(COLUMNS)}"
        raise best.error(best.header_line, message)
    for column in (*COLUMNS, *CYCLE_COLUMNS):
        if best.headings.count(column) > 1:
            raise best.error(best.header_line, f"`{column}` heads two columns; remove one")
    return best


def _decimal_mark(table: _Table) -> numbers.Mark:
    """Return the decimal mark of the first number that can be read only one way."""
    doubt = None
    for line, _, begin, end, _, cost, wake in table.rows():
        for cell in filter(None, (begin, end, cost, wake)):
            point, comma = (numbers.parse(cell, mark) for mark in ("point", "comma"))
            if (point is None) != (comma is None):
                return "point" if comma is None else "comma"
            # Between commas, a point is the format's own.
            if point != comma and (table.separator != "," or "," in cell):
                doubt = doubt or (line, f"`{cell}` may be {point:g} or {comma:g}")
    if doubt:
        raise table.error(doubt[0], f"{doubt[1]}; add --decimal point or --decimal comma")
    return "point"


def _time(column: str, cell: str, mark: numbers.Mark) -> float:
    seconds = numbers.parse(cell, mark)
    if seconds is None:
        if not cell:
            raise ValueError(f"`{column}` is empty; fill it in, or remove the row")
        if numbers.parse(cell, "point" if mark == "comma" else "comma") is not None:
            raise ValueError(
                f"{shown(cell)} in `{column}` does not fit the decimal {mark} that this trace is "
                "read with; write all its numbers one way"
            )
        raise ValueError(
            f"{shown(cell)} in `{column}` is not a number of seconds from 0; write one such as 12.5"
        )
    if seconds > MAX_SECONDS:
        raise ValueError(f"{shown(cell)} in `{column}` is too large; write times in seconds")
    return seconds


@functools.lru_cache(maxsize=64)
def _cycle(cost_cell: str, wake_cell: str, mark: numbers.Mark) -> Cycle:
    cost = _time("cycle_cost_s", cost_cell, mark)
    wake = _time("wake_delay_s", wake_cell, mark) if wake_cell else cost / 2
    if wake > cost:
        raise ValueError(
            f"`wake_delay_s` is {wake_cell}, more than the {cost_cell} of `cycle_cost_s`; "
            "the cycle is a sleep and a wake together"
        )
    return Cycle(cost, wake)


def _state(cell: str) -> ActivityState:
    if state := _STATES.get(cell.lower()):
        return state
    if not cell:
        raise ValueError("`state` is empty; fill it in, or remove the row if it is a total")
    raise ValueError(
        f"{shown(cell)} in `state` is neither working nor waiting; "
        "write one of them, and no row for idle time"
    )
