"""When a `wake` schedule last came due."""

import functools
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

_FIELDS = ("minute", "hour", "day", "month", "weekday")
# The library has no nicknames, so hosts get what they stand for.
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def parse(text: str) -> str:
    """Return the line that hosts get. Raise ValueError if cronsim cannot read one of its fields."""
    fields = _NICKNAMES.get(text.strip().lower(), text).split()
    if len(fields) != len(_FIELDS):
        raise ValueError('is not five cron fields; write one such as "0 6 * * MON-FRI" or "@daily"')
    for name, field in zip(_FIELDS, fields, strict=True):
        alone = " ".join(field if other == name else "*" for other in _FIELDS)
        try:
            CronSim(alone, datetime.fromtimestamp(0, UTC))
        except (CronSimError, ValueError, TypeError, AssertionError, RecursionError):
            raise ValueError(
                f"has a {name} field that cron cannot read; write it as in crontab(5), or use *"
            ) from None
    return " ".join(fields)


def last_due(lines: tuple[str, ...], now: float) -> float | None:
    return _last_due(lines, int(now // 60))


@functools.lru_cache(maxsize=1024)
def _last_due(lines: tuple[str, ...], minute: int) -> float | None:
    moment = datetime.fromtimestamp(minute * 60 + 1, UTC)
    return max(filter(None, (_before(line, moment) for line in lines)), default=None)


def _before(line: str, moment: datetime) -> float | None:
    try:
        return next(CronSim(line, moment, reverse=True)).timestamp()
    except (CronSimError, StopIteration):
        return None  # such as the 31st of February
