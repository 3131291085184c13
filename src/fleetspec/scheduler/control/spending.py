"""Answers `cost --by user` and the console with what each agent or user used, and its price."""

import asyncio
import heapq
import time
from collections import defaultdict

from msgspec.structs import replace

from fleetspec.contract.metering import HostSpending, MeterSpending, Spending, SpendingQuery
from fleetspec.policy import pricing
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.state import meter_queries, spending


async def report(manager: InstanceManager, query: SpendingQuery) -> HostSpending:
    await manager.metering.write()
    meter, prices = manager.metering.meter, manager.release.host.prices
    renames = {
        (tenant, old): name
        for (tenant, name), agent in manager.release.agents.items()
        for old in agent.config.renamed_from
    }

    def finished(line: Spending) -> Spending:
        agent = renames.get((line.tenant, line.agent), line.agent)
        return replace(line, agent=agent, charge=prices and pricing.charge(prices, line))

    meters, models = [], set[str]()

    def price(lines: list[Spending]) -> list[Spending]:
        """There is a line for every user, which is too much work for the event loop."""
        lines = list(map(finished, lines))
        models.update(model for line in lines for model in line.tokens)
        return _dearest(lines, query.most) if query.most else lines

    for name in (None, *meter.copies()):
        path = meter.path_of_copy(name) if name else meter.path
        copied = await meter_queries.copied(path) if name else None
        lines = await spending.lines(path, query, copied or time.time())
        lines = await asyncio.to_thread(price, lines)
        recovered = await meter_queries.recovered(path) if name else None
        shown = name or manager.metering.meter_name
        meters.append(MeterSpending(meter=shown, copied=copied, lines=lines, recovered=recovered))
    users = {line.user for each in meters for line in each.lines}.union(query.users)
    return HostSpending(
        meters=meters,
        keys=manager.database.keys(users, query.tenants),
        currency=prices.currency if prices else None,
        unpriced_models=pricing.unpriced(prices, models) if prices else [],
    )


def _dearest(lines: list[Spending], most: int) -> list[Spending]:
    totals = defaultdict[str, float](float)
    for line in lines:
        totals[line.user] += line.charge.total if line.charge else line.awake
    kept = set(heapq.nlargest(most, totals, key=totals.__getitem__))
    return [line for line in lines if line.user in kept]
