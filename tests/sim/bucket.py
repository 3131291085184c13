"""A fake object store, under the real `Bucket`, with each host's own way to it."""

import asyncio
import collections
import datetime
import hashlib
from pathlib import Path
from types import SimpleNamespace

from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

# "late" carries a request out after its caller has given up, and "mute" loses only the reply.
FAULTS = ("refusing", "hanging", "flaky", "mute", "late", "read-only")
_LATE_SECONDS = 25


class Store:
    def __init__(self, clock):
        self._clock = clock
        self.objects = {}  # The content and the time of writing, by name.
        self.requests = collections.Counter()

    def names(self, prefix=""):
        return sorted(name for name in self.objects if name.startswith(prefix))

    def get(self, name):
        if name not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[name][0], self._version(name)

    def put(self, name, content, mode=None):
        if mode == "create" and name in self.objects:
            raise AlreadyExistsError(name)
        is_stale = isinstance(mode, dict) and (
            name not in self.objects or mode["e_tag"] != self._version(name)
        )
        if is_stale:
            raise PreconditionError(name)
        self.objects[name] = (content, self._clock())

    def list(self, directory, after, count):
        names = [name for name in self.names(f"{directory}/" if directory else "") if name > after]
        return [
            {
                "path": name,
                "e_tag": self._version(name),
                "size": len(self.objects[name][0]),
                "last_modified": datetime.datetime.fromtimestamp(
                    self.objects[name][1], datetime.UTC
                ),
            }
            for name in names[:count]
        ]

    def delete(self, name):
        self.objects.pop(name, None)

    def _version(self, name):
        return f'"{hashlib.md5(self.objects[name][0]).hexdigest()}"'


class Client:
    """The part of obstore's `S3Store` that `Bucket` uses. `send` makes one request."""

    def __init__(self, send):
        self._send = send

    async def get_async(self, name):
        content, version = await self._send("get", name)

        async def whole():
            return content

        async def stream(_):
            yield content

        return SimpleNamespace(meta={"e_tag": version}, bytes_async=whole, stream=stream)

    async def put_async(self, name, content, mode=None, **_):
        content = content.read_bytes() if isinstance(content, Path) else content
        await self._send("put", name, content, mode)

    async def list_async(self, directory, offset, chunk_size):
        after = offset or ""
        while page := await self._send("list", directory, after, chunk_size):
            yield page
            if len(page) < chunk_size:
                return
            after = page[-1]["path"]

    async def delete_async(self, name):
        await self._send("delete", name)


async def send(simulation, method, *arguments):
    """A request that has been sent is carried out even if its host dies or gives up."""
    kernel, store, loop = simulation.kernel, simulation.store, asyncio.get_running_loop()
    fault, reply = simulation.running_host.bucket_fault, loop.create_future()
    if fault == "flaky":
        fault = kernel.random.choice((None, None, "refusing", "mute"))
    store.requests[method] += 1

    def deliver(settle, value):
        loop.call_later(kernel.latency(), lambda: reply.done() or settle(value))

    def arrive():
        try:
            if fault == "refusing" or (fault == "read-only" and method in ("put", "delete")):
                raise GenericError("status code: 503")
            result = getattr(store, method)(*arguments)
            if fault == "mute":
                raise GenericError("the connection was reset")
        except (AlreadyExistsError, FileNotFoundError, GenericError, PreconditionError) as error:
            deliver(reply.set_exception, error.with_traceback(None))
        else:
            deliver(reply.set_result, result)

    if fault != "hanging":
        kernel.loop.call_later(_LATE_SECONDS if fault == "late" else kernel.latency(), arrive)
    return await reply
