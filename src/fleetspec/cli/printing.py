"""Tables, JSON and times. What hosts and guests say is shown as text, never obeyed."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from fleetspec.errors import UsageError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def inert(text: str) -> str:
    return _CONTROL.sub(" ", text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut or wrapped, so that names can be copied and piped."""
    lines = [list(header)]
    lines += [[" ".join(inert(str(cell)).split()) or "-" for cell in row] for row in rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def warn(text: str) -> None:
    print(inert(text), file=sys.stderr)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f}{unit}" if unit == "B" else f"{count:.1f}{unit}"
        count /= 1024
    return f"{count:.1f}TiB"


def moment(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_moment(text: str, option: str) -> float:
    """An ISO 8601 time, in UTC unless it says otherwise, or a duration ago."""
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
