"""Reads what each agent or user used, in equal steps of a period, from a meter's file."""

import asyncio
import time
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract.metering import Spending, SpendingQuery
from fleetspec.scheduler.state import meter_queries

_WITHIN = "ended > :since AND began < :until"
_WANTED = """
    (:tenants = '[]' OR tenant IN (SELECT value FROM json_each(:tenants)))
    AND (:users = '[]' OR {user} IN (SELECT value FROM json_each(:users)))
"""
# `pieces` cuts each span at the ends of the steps.
_TIMES = f"""
    WITH RECURSIVE
    chosen AS (
        SELECT tenant, agent, instance, kind, vcpus, memory, stored, began, ended FROM spans
        WHERE kind IN ('awake', 'wake', 'sleep', 'checkpoint') AND {_WITHIN}
        UNION ALL
        SELECT tenant, agent, instance, 'kept', 0, 0, stored, began, ended
        FROM {{levels}} {_WITHIN}),
    pieces (step, tenant, agent, user, kind, vcpus, memory, stored, is_first, began, ended) AS (
        SELECT CAST((max(began, :since) - :since) / :length AS INTEGER), tenant, agent, {{user}},
            kind, vcpus, memory, stored, began >= :since, max(began, :since), min(ended, :until)
        FROM (SELECT * FROM chosen) LEFT JOIN {{families}} ON fork = instance WHERE {_WANTED}
        UNION ALL
        SELECT step + 1, tenant, agent, user, kind, vcpus, memory, stored, 0,
            :since + (step + 1) * :length, ended
        FROM pieces WHERE ended > :since + (step + 1) * :length AND step + 1 < :steps)
    SELECT step, tenant, agent, user, vcpus, memory, total(seconds * (kind = 'awake')),
        total(seconds * (kind IN ('wake', 'sleep', 'checkpoint'))), sum(kind = 'wake' AND is_first),
        total(seconds * stored * (kind = 'kept'))
    FROM (SELECT *, min(ended, :since + (step + 1) * :length) - began AS seconds FROM pieces)
    GROUP BY 1, 2, 3, 4, 5, 6
"""
_AMOUNTS = f"""
    SELECT CAST((at - :since) / :length AS INTEGER), tenant, agent, {{user}}, kind, model,
        sum(amount)
    FROM amounts LEFT JOIN {{families}} ON fork = instance
    WHERE at >= CAST(:since AS INTEGER) AND at < :until AND {_WANTED} GROUP BY 1, 2, 3, 4, 5, 6
"""
_FAMILIES = "(SELECT fork, user AS ancestor FROM families)"
_NO_FAMILIES = "(SELECT NULL AS fork, NULL AS ancestor)"


async def lines(path: Path, query: SpendingQuery, ended: float) -> list[Spending]:
    """The file's records end at `ended`. The steps divide the period that was asked for."""
    until = time.time() if query.until is None else query.until
    if min(until, ended) <= query.since:
        return []
    is_itemized = await meter_queries.itemized_since(path) is not None
    of_agents = "spans WHERE kind = 'kept' AND" + " 0 AND" * query.by_user
    parts = {
        "user": "coalesce(ancestor, instance)" if query.by_user else "''",
        "levels": "levels WHERE" if query.by_user and is_itemized else of_agents,
        "families": _FAMILIES if query.by_user and is_itemized else _NO_FAMILIES,
    }
    values = {
        "since": query.since,
        "until": min(until, ended),
        "length": (until - query.since) / query.steps,
        "steps": query.steps,
        "tenants": msgspec.json.encode(query.tenants).decode(),
        "users": msgspec.json.encode(query.users).decode(),
    }
    times = await meter_queries.read(path, _TIMES.format(**parts), **values)
    amounts = (
        await meter_queries.read(path, _AMOUNTS.format(**parts), **values) if is_itemized else []
    )
    return await asyncio.to_thread(_as_lines, times, amounts)


def _as_lines(times: list[Any], amounts: list[Any]) -> list[Spending]:
    def line(row: Any) -> Spending:
        return Spending(**dict(zip(Spending.__struct_fields__, row, strict=False)))

    own: dict[Any, Spending] = {}
    for row in amounts:
        own[row[:4]] = meter_queries.with_amount(own.get(row[:4]) or line(row[:4]), *row[4:])
    return [*map(line, times), *own.values()]
