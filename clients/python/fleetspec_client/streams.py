"""Follows a stream of server-sent events, and resumes it when it breaks."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Protocol, TypeVar

import httpx2

from fleetspec_client import protocol

_Item_co = TypeVar("_Item_co", covariant=True)


class Reader(Protocol[_Item_co]):
    def request(self) -> httpx2.Request: ...

    def take(self, line: str) -> _Item_co | None: ...


def follow(send: Callable[..., httpx2.Response], reader: Reader[_Item_co]) -> Iterator[_Item_co]:
    while True:
        response = send(reader.request(), stream=True)
        try:
            for line in response.iter_lines():
                if item := reader.take(line):
                    yield item
        except httpx2.TransportError:
            pass
        finally:
            response.close()
        time.sleep(protocol.pause(0))


async def follow_async(
    send: Callable[..., Awaitable[httpx2.Response]], reader: Reader[_Item_co]
) -> AsyncIterator[_Item_co]:
    while True:
        response = await send(reader.request(), stream=True)
        try:
            async for line in response.aiter_lines():
                if item := reader.take(line):
                    yield item
        except httpx2.TransportError:
            pass
        finally:
            await response.aclose()
        await asyncio.sleep(protocol.pause(0))
