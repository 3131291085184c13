"""For tools that run inside the guest: ask the host before each, and tell it afterwards.

This gate is cooperative. It fails closed: whatever goes wrong, the tool does not run.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import http.client
import inspect
import json
import os
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

MAX_RESULT_CHARACTERS = 2**16

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A model may use one id twice. Only its first use here can be a replay of an earlier process's.
_keys_used: set[str] = set()


class NotRun(Exception):
    """The tool was not run, or its changes were not kept. The message is fit for a model."""


class Ticket:
    def __init__(self, answer: Mapping[str, Any]) -> None:
        self.id: str | None = answer.get("id")
        self.run: bool = answer["run"]  # false: it ran before, and `result` is what it gave
        self.result: Any = answer.get("result")


def begin(tool: str, arguments: Mapping[str, Any], key: str | None = None) -> Ticket:
    """Waits for the tier's checkpoint and approval. `key` is the framework's id for the call."""
    if "FLEETSPEC_GATEWAY_URL" not in os.environ and os.environ.get("FLEETSPEC_UNGATED") == "1":
        return Ticket({"run": True})
    first_use = key not in _keys_used
    request = {"tool": tool, "arguments": arguments, "key": key if first_use else None}
    ticket = Ticket(_ask("POST", "/begin", request))
    if key:
        _keys_used.add(key)
    return ticket


def end(ticket: Ticket, result: object = None) -> None:
    """Waits for the tier's review. If that rolls back, this never returns: `begin` raises."""
    if ticket.id and ticket.run:
        try:
            kept = len(json.dumps(result, allow_nan=False)) <= MAX_RESULT_CHARACTERS
        except (TypeError, ValueError):
            kept = False
        result = result if kept else str(result)[:MAX_RESULT_CHARACTERS]
        _ask("POST", "/end", {"id": ticket.id, "result": result})


@contextlib.contextmanager
def ending(ticket: Ticket) -> Iterator[Ticket]:
    """Ends it with the `result` that the block gives it. A tool that fails may have acted too."""
    try:
        yield ticket
    except Exception as error:
        end(ticket, f"it failed: {error}")
        raise
    end(ticket, ticket.result)


@contextlib.asynccontextmanager
async def ending_async(ticket: Ticket) -> AsyncIterator[Ticket]:
    try:
        yield ticket
    except Exception as error:
        await asyncio.to_thread(end, ticket, f"it failed: {error}")
        raise
    await asyncio.to_thread(end, ticket, ticket.result)


def run(
    tool: str, arguments: Mapping[str, Any], work: Callable[[], Any], key: str | None = None
) -> Any:
    ticket = begin(tool, arguments, key)
    if ticket.run:
        with ending(ticket):
            ticket.result = work()
    return ticket.result


async def run_async(
    tool: str,
    arguments: Mapping[str, Any],
    work: Callable[[], Awaitable[Any]],
    key: str | None = None,
) -> Any:
    ticket = await asyncio.to_thread(begin, tool, arguments, key)
    if ticket.run:
        async with ending_async(ticket):
            ticket.result = await work()
    return ticket.result


def tool(function: _Function) -> _Function:
    """Decorator: each call is an action, under the function's name and with its arguments."""
    signature = inspect.signature(function)

    def parts(args: Any, kwargs: Any) -> tuple[str, dict[str, Any], Callable[[], Any]]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return function.__name__, bound.arguments, lambda: function(*args, **kwargs)

    @functools.wraps(function)
    def gated(*args: Any, **kwargs: Any) -> Any:
        return run(*parts(args, kwargs))

    @functools.wraps(function)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        return await run_async(*parts(args, kwargs))

    return cast(_Function, gated_async if inspect.iscoroutinefunction(function) else gated)


def undone() -> list[dict[str, Any]]:
    """What this agent did in time that a restore undid, and what is of unknown outcome."""
    if "FLEETSPEC_GATEWAY_URL" not in os.environ:
        return []
    return cast(list[dict[str, Any]], _ask("GET", "/undone", None)["actions"])


def _ask(method: str, path: str, request: object) -> Any:
    if not (base := os.environ.get("FLEETSPEC_GATEWAY_URL")):
        raise NotRun(
            "fleetspec: there is no gate to ask; give the agent a `risk` policy, "
            "or set FLEETSPEC_UNGATED=1 to run tools unchecked"
        )
    url = urllib.parse.urlsplit(base)
    connection = http.client.HTTPConnection(url.netloc)
    try:
        body = None if request is None else json.dumps(request, allow_nan=False).encode()
        connection.request(method, url.path + path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        answer = json.load(reply)
        if reply.status != 200:
            raise NotRun(answer["error"]["message"])
    except (OSError, http.client.HTTPException, TypeError, ValueError, KeyError) as error:
        raise NotRun(f"fleetspec: the gate could not be asked: {error}") from error
    finally:
        connection.close()
    return answer
