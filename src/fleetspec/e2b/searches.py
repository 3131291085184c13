"""Lists sandboxes and snapshots on all of a tenant's hosts."""

import datetime
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec

from fleetspec.api.owners import Session
from fleetspec.contract import api, cursors, sandboxes
from fleetspec.contract.sandboxes import Search, View
from fleetspec.e2b import bodies, errors
from fleetspec.relay.rejections import Rejection

Page = tuple[list[dict[str, object]], str | None]  # with the token of the next

_STATES = {"running": ("running",), "paused": ("paused", "paused-disk")}
_ALL_STATES = ("running", "paused", "paused-disk", "killed")
_FILTERS = ("metadata", "state", "order", "startedAfter", "template", "nextToken", "limit")
_SNAPSHOT_FILTERS = ("sandboxID", "name", "nextToken", "limit")
# The SDK gives back the time that it was shown, which is rounded.
_ROUNDING_SECONDS = 0.001


async def list_sandboxes(session: Session, query: Mapping[str, str]) -> Page:
    _require_known(query, _FILTERS)
    try:
        names = query.get("state", "running,paused").split(",")
        since = query.get("startedAfter")
        after = query.get("nextToken")
        fields = {
            "states": [state for name in names for state in _STATES[name]],
            "agent": query.get("template"),
            "labels": {unquote(k): unquote(v) for k, v in parse_qsl(query.get("metadata"), True)},
            "since": datetime.datetime.fromisoformat(since).timestamp() - _ROUNDING_SECONDS
            if since
            else 0,
            "is_ascending": {"asc": True, "desc": False}[query.get("order", "desc")],
            "after": cursors.decode(after, tuple[float, str]) if after else None,
            "limit": int(query.get("limit", 100)),
        }
        wanted = msgspec.convert(fields, Search)
    except (ValueError, KeyError, OverflowError) as error:
        raise Rejection("invalid", f"the query is not valid: {str(error)[:200]}") from None
    views, last = await _search(session, wanted)
    return list(map(bodies.describe, views)), last and cursors.encode(last)


async def list_snapshots(session: Session, query: Mapping[str, str]) -> Page:
    _require_known(query, _SNAPSHOT_FILTERS)
    limit = query.get("limit", "100")
    if not (limit.isdecimal() and len(limit) < 5 and 1 <= int(limit) <= api.MAX_PAGE):
        raise Rejection("invalid", f"`limit` is a number from 1 to {api.MAX_PAGE}")
    found = await snapshots(session, query.get("sandboxID"), query.get("name"))
    later = sorted(each for each in found if each > query.get("nextToken", ""))
    page = later[: int(limit)]
    shown = [describe_snapshot(each, found[each]) for each in page]
    return shown, page[-1] if len(later) > len(page) else None


async def snapshots(session: Session, sandbox: str | None, name: str | None) -> dict[str, str]:
    """Return their names by their ids, those of the newest sandboxes first."""
    found: dict[str, str] = {}
    fields: dict[str, Any] = {"states": _ALL_STATES, "id": sandbox, "with_snapshots": True}
    while True:
        views, fields["after"] = await _search(session, Search(**fields, limit=api.MAX_PAGE))
        for view in views:
            own = reversed(view.sandbox.snapshots.items())
            found |= {f"{view.id}-{each}": named for each, named in own if name in (None, named)}
        if fields["after"] is None:
            return found


def describe_snapshot(snapshot_id: str, name: str) -> dict[str, object]:
    return {"snapshotID": snapshot_id, "names": [name] if name else []}


async def _search(session: Session, wanted: Search) -> tuple[list[View], tuple[float, str] | None]:
    """E2B's lists cannot say that they are incomplete, so a missing host is an error."""
    pages, missing = await session.ask_all(sandboxes.SEARCH, wanted)
    if missing:
        raise Rejection("unavailable", f"these hosts did not answer: {', '.join(missing)}")
    found = {(view.created, view.id): view for page in pages for view in page.views}
    places = sorted(found, reverse=not wanted.is_ascending)
    last = places[wanted.limit - 1] if len(places) > wanted.limit else None
    return [found[place] for place in places[: wanted.limit]], last


def _require_known(query: Mapping[str, str], known: tuple[str, ...]) -> None:
    if unknown := sorted(query.keys() - known):
        raise errors.unsupported(f"the filter `{unknown[0][:64]}`")
