"""When a `wake` schedule last came due."""

import functools
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError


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
