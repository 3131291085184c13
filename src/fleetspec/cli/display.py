"""Prints tables, JSON and times. Text from hosts and guests cannot control the terminal."""

import sys
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from fleetspec.contract.wording import inert as inert
from fleetspec.errors import UsageError


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def say(text: str) -> None:
    print(inert(text))


def print_result(as_json: bool, value: object, *lines: str) -> None:
    """Print `value` as JSON if --json was given, and otherwise the lines that describe it."""
    if as_json:
        print_json(value)
    elif lines:
        say("\n".join(lines))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out columns without cutting or wrapping them, so that names can be copied and piped."""
    lines = [list(header)]
    lines += [[" ".join(inert(str(cell)).split()) or "-" for cell in row] for row in rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table(header, rows))


def warn(*lines: str) -> None:
    for line in lines:
        print(inert(line), file=sys.stderr)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f}{unit}" if unit == "B" else f"{count:.1f}{unit}"
        count /= 1024
    return f"{count:.1f}TiB"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_moment(text: str, option: str) -> float:
    """Parse an ISO 8601 time, which is UTC by default, or a duration that means "that long ago"."""
    from fleetspec.spec.model.quantities import parse_duration

    try:
        parsed = datetime.fromisoformat(text.strip().removesuffix(" UTC"))
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        pass
    try:
        return time.time() - parse_duration(text.strip().removesuffix("ago").strip())
    except ValueError:
        raise UsageError(
            f"{option}: {text!r} is not a time; write 2026-12-24T18:00:00Z, or 2h for two hours ago"
        ) from None


def age(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def write_output(output: bytes) -> None:
    """Write an agent's output unchanged, except on a terminal, which escape codes could harm."""
    if sys.stdout.isatty():
        output = inert(output.decode(errors="replace")).encode()
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
