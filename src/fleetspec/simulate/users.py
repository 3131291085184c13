"""What each user cost, over all of the hosts' records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fleetspec.contract.metering import Spending
from fleetspec.contract.prices import Prices
from fleetspec.policy import pricing

_CHARGES = ("running", "snapshots", "storage", "tokens", "total")
_COST_FIELDS = ("running_cost", "snapshot_cost", "storage_cost", "token_cost", "cost")
_USE_FIELDS = (
    *("awake_seconds", "wakes", "byte_seconds"),
    *("snapshot_written_bytes", "snapshot_read_bytes", "tokens"),
)
FIELDS = ("tenant", "agent", "user", "id", *_USE_FIELDS, *_COST_FIELDS)


@dataclass(frozen=True)
class User:
    tenant: str
    agent: str
    key: str | None  # None once its instance is erased
    id: str
    figures: dict[str, float | None]  # Costs are None without prices.

    def as_row(self) -> dict[str, object]:
        values = (self.tenant, self.agent, self.key, self.id, *self.figures.values())
        return dict(zip(FIELDS, values, strict=True))


def of(
    lines: Iterable[Spending],
    keys: Mapping[str, str],
    renames: Mapping[str, str],
    prices: Prices | None,
) -> list[User]:
    """Return the users, the dearest first."""
    own = defaultdict[tuple[str, str], list[Spending]](list)
    for line in lines:
        name = f"{line.tenant}/{line.agent}"
        own[renames.get(name, name), line.user].append(line)
    users = []
    for (name, user), spent in own.items():
        tenant, _, agent = name.partition("/")
        figures = dict(zip(FIELDS[4:], _sums(spent, prices), strict=True))
        users.append(User(tenant, agent, keys.get(user), user, figures))
    weight = "cost" if prices else "awake_seconds"
    return sorted(users, key=lambda user: (-(user.figures[weight] or 0), user.id))


def _sums(lines: list[Spending], prices: Prices | None) -> Iterator[float | None]:
    for name in ("awake", "wakes", "byte_seconds", "written", "read"):
        yield sum(getattr(line, name) for line in lines)
    yield sum(used.total for line in lines for used in line.tokens.values())
    charges = [pricing.charge(prices, line) for line in lines] if prices else []
    for name in _CHARGES:
        yield float(f"{sum(getattr(each, name) for each in charges):.10g}") if prices else None
