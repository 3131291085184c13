"""Gates tools that run inside the guest: asks the host before each call, and reports its result.

The gate is cooperative, and it fails closed: after any error, the tool does not run.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import http.client
import inspect
import json
import os
import socket
import threading
import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from fleetspec.guest import encoding

MAX_RESULT_CHARACTERS = 2**16

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A model may reuse a call id, so only a key's first use in this process counts as a replay.
_keys_used: set[str] = set()


class NotRun(Exception):
    """The tool was not run, or its changes were not kept. The message is written for a model."""


class Ticket:
    def __init__(self, answer: Mapping[str, Any]) -> None:
        self.id: str | None = answer.get("id")
        self.run: bool = answer["run"]  # if false, the tool ran before and returned `result`
        self.result: Any = answer.get("result")


def begin(
    tool: str, arguments: Mapping[str, Any], key: str | None = None, *, replay: bool = False
) -> Ticket:
    """Wait for the tier's checkpoint and approval. `key` is the framework's id for the call.

    Set `replay` if this process may be repeating a call that it has already made with this key.
    """
    return _begin(_Request(), tool, arguments, key, replay)


async def begin_async(
    tool: str, arguments: Mapping[str, Any], key: str | None = None, *, replay: bool = False
) -> Ticket:
    """Like `begin`. Cancelling it hangs up, which makes the host withdraw the action."""
    request = _Request()
    answer = _in_thread(_begin, request, tool, arguments, key, replay)
    try:
        return cast(Ticket, await asyncio.wrap_future(answer))
    except asyncio.CancelledError:
        request.hang_up()
        # The host may have let the tool run just before, and then it waits for the action's end.
        _in_thread(lambda: end(answer.result(), "it was cancelled before it ran"))
        raise


def _begin(
    request: _Request, tool: str, arguments: Mapping[str, Any], key: str | None, replay: bool
) -> Ticket:
    if _is_ungated():
        return Ticket({"run": True})
    body = {"tool": tool, "arguments": encode_arguments(tool, arguments)}
    may_be_replay = replay or key not in _keys_used
    ticket = Ticket(request.send("POST", "/begin", {**body, "key": key if may_be_replay else None}))
    if key:
        _keys_used.add(key)
    return ticket


def encode_arguments(tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    encoded = {}
    for name, value in arguments.items():
        try:
            encoded[name] = encoding.to_json(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise NotRun(
                f"fleetspec: the argument {name!r} of {tool} cannot be sent to the gate: {error}; "
                "pass plain data, a dataclass or a pydantic model"
            ) from error
    return encoded


def end(ticket: Ticket, result: object = None) -> None:
    """Report the result, and wait for the tier's review.

    If the review rolls the VM back, this call never returns, and `begin` raises NotRun instead.
    """
    if ticket.id and ticket.run:
        try:
            result = encoding.to_json(result)
            fits = len(json.dumps(result)) <= MAX_RESULT_CHARACTERS
        except (TypeError, ValueError, RecursionError):
            fits = False
        result = result if fits else str(result)[:MAX_RESULT_CHARACTERS]
        _Request().send("POST", "/end", {"id": ticket.id, "result": result})


def describe_failure(error: BaseException) -> object:
    if isinstance(error, Exception):
        return f"it failed: {error}"
    return "it was cancelled while it ran, and may have had some effect"


@contextlib.contextmanager
def ending(
    ticket: Ticket, describe: Callable[[BaseException], object] = describe_failure
) -> Iterator[Ticket]:
    """End the action with the `ticket.result` that the block sets, or with what it raises."""
    try:
        yield ticket
    except Exception as error:
        end(ticket, describe(error))
        raise
    except BaseException as cancellation:
        _in_thread(end, ticket, describe(cancellation))  # a cancellation waits for no review
        raise
    end(ticket, ticket.result)


@contextlib.asynccontextmanager
async def ending_async(
    ticket: Ticket, describe: Callable[[BaseException], object] = describe_failure
) -> AsyncIterator[Ticket]:
    try:
        yield ticket
    except BaseException as error:
        ended = _in_thread(end, ticket, describe(error))
        if isinstance(error, Exception):
            await asyncio.wrap_future(ended)
        raise
    await asyncio.wrap_future(_in_thread(end, ticket, ticket.result))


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
    ticket = await begin_async(tool, arguments, key)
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
        arguments = dict(bound.arguments)
        if (first := next(iter(arguments), "")) in ("self", "cls"):
            del arguments[first]
        return function.__name__, arguments, lambda: function(*args, **kwargs)

    @functools.wraps(function)
    def gated(*args: Any, **kwargs: Any) -> Any:
        return run(*parts(args, kwargs))

    @functools.wraps(function)
    async def gated_async(*args: Any, **kwargs: Any) -> Any:
        return await run_async(*parts(args, kwargs))

    return cast(_Function, gated_async if inspect.iscoroutinefunction(function) else gated)


def undone() -> list[dict[str, Any]]:
    """List this agent's actions that a restore made it forget, or whose outcome is unknown."""
    if "FLEETSPEC_GATEWAY_URL" not in os.environ:
        return []
    return cast(list[dict[str, Any]], _Request().send("GET", "/undone", None)["actions"])


def ask(path: str) -> Any:
    """Make a request that has no arguments."""
    return _Request().send("POST", path, {})


def _is_ungated() -> bool:
    return "FLEETSPEC_GATEWAY_URL" not in os.environ and os.environ.get("FLEETSPEC_UNGATED") == "1"


def _in_thread(function: Callable[..., Any], *args: Any) -> concurrent.futures.Future[Any]:
    """Start a call that cannot be cancelled. Waits for approval would fill a shared thread pool."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call).start()
    return future


class _Request:
    """One HTTP request to the gate, which another thread can abandon."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._is_abandoned = False

    def hang_up(self) -> None:
        """Close only the sending side, so that an answer already on its way is still read."""
        self._is_abandoned = True
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def send(self, method: str, path: str, content: object) -> Any:
        if not (base := os.environ.get("FLEETSPEC_GATEWAY_URL")):
            raise NotRun(
                "fleetspec: there is no gate to ask; give the agent a `risk` policy, "
                "or set FLEETSPEC_UNGATED=1 to run tools unchecked"
            )
        url = urllib.parse.urlsplit(base)
        connection = http.client.HTTPConnection(url.netloc)
        try:
            connection.connect()
            self._socket = connection.sock
            if self._is_abandoned:
                raise NotRun("fleetspec: the call was cancelled")
            body = None if content is None else json.dumps(content).encode()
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
