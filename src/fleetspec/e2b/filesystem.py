"""E2B's service `filesystem.Filesystem`. Each method answers the call of its name."""

import contextlib
import posixpath
import stat
from dataclasses import dataclass

from aiohttp import web

from fleetspec.api.workspace import handlers
from fleetspec.api.workspace.guest import Workspace
from fleetspec.contract import workspace
from fleetspec.contract.workspace import Batch, Done, Entry
from fleetspec.e2b import bodies
from fleetspec.e2b.bodies import Body
from fleetspec.e2b.rpc import Events, Rpc
from fleetspec.relay.rejections import Rejection

METADATA_PREFIX = "e2b."
MAX_ENTRIES = 100_000

_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_MODES = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "link": stat.S_IFLNK}


class _Path(Body, frozen=True, kw_only=True):
    path: str = ""


class _Listing(_Path, frozen=True, kw_only=True):
    depth: int = 1


class _Move(Body, frozen=True, kw_only=True):
    source: str
    destination: str


class _Watch(_Path, frozen=True, kw_only=True):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # No mount is refused.


class _Watcher(Body, frozen=True, kw_only=True):
    watcher_id: str


@dataclass(frozen=True)
class Filesystem:
    rpc: Rpc
    place: Workspace

    async def stat(self) -> web.Response:
        path = (await self.rpc.message(_Path)).path
        return self._entry(await self.place.call("stat", Entry, path=path))

    async def make_dir(self) -> web.Response:
        path = (await self.rpc.message(_Path)).path
        return self._entry(await self.place.call("make_directory", Entry, path=path, mode=None))

    async def move(self) -> web.Response:
        given = await self.rpc.message(_Move)
        moved = await self.place.call("move", Entry, path=given.source, to=given.destination)
        return self._entry(moved)

    async def remove(self) -> web.Response:
        if not (path := (await self.rpc.message(_Path)).path):
            raise Rejection("invalid", "the path is empty")
        try:
            await self.place.call("remove", Done, path=path)
        except Rejection as error:
            if error.error != "not_found":
                raise
        return self.rpc.reply({})

    async def list_dir(self) -> web.Response:
        given = await self.rpc.message(_Listing)
        fields = {"path": given.path, "depth": max(1, given.depth), "limit": workspace.MAX_PAGE}
        entries, cursor = list[object](), ""
        for _ in range(MAX_ENTRIES // workspace.MAX_PAGE):
            page = await self.place.call("list", workspace.Entries, cursor=cursor, **fields)
            entries += map(_describe, page.entries)
            if not (cursor := page.next or ""):
                return self.rpc.reply({"entries": entries})
            if len(entries) > MAX_ENTRIES:
                break
        raise Rejection("invalid", f"it has over {MAX_ENTRIES:,} entries; list less of it")

    async def watch_dir(self) -> web.StreamResponse:
        async def follow(given: _Watch) -> Events:
            own = await self._watch(given)
            try:
                yield {"start": {}}
                async with contextlib.aclosing(self.place.follow("watch", own, "")) as output:
                    async for batch, data in output:
                        for event in _events(batch, data):
                            yield {"filesystem": event}
                        _require_open(batch)
            finally:
                self.place.tidy("forget", kind="watch", id=own)

        return await self.rpc.stream(follow(await self.rpc.message(_Watch)), {"keepalive": {}})

    async def create_watcher(self) -> web.Response:
        return self.rpc.reply({"watcherId": await self._watch(await self.rpc.message(_Watch))})

    async def get_watcher_events(self) -> web.Response:
        own = (await self.rpc.message(_Watcher)).watcher_id
        batch, data = await self.place.read("watch", own, "unread")
        if not data:
            _require_open(batch)
        return self.rpc.reply({"events": _events(batch, data)})

    async def remove_watcher(self) -> web.Response:
        own = (await self.rpc.message(_Watcher)).watcher_id
        await self.place.call("forget", Done, kind="watch", id=own)
        return self.rpc.reply({})

    async def _watch(self, given: _Watch) -> str:
        fields = {"path": given.path, "recursive": given.recursive, "entries": given.include_entry}
        await self.place.call("watch", Done, id=(own := workspace.new_id()), **fields)
        return own

    def _entry(self, entry: Entry) -> web.Response:
        return self.rpc.reply({"entry": _describe(entry)})


def metadata(entry: Entry) -> dict[str, str]:
    own = (name for name in entry.attributes if name.startswith(METADATA_PREFIX))
    return {name.removeprefix(METADATA_PREFIX): entry.attributes[name] for name in own}


def _describe(entry: Entry) -> dict[str, object]:
    """E2B gives a link the type of what it leads to. Its SDKs drop an entry that has no type."""
    kind = (entry.link and entry.link.type) or entry.type
    link = {"symlinkTarget": entry.link.path, "isSymlink": True} if entry.link else {}
    return {
        "name": posixpath.basename(entry.path),
        "path": entry.path,
        "type": _TYPES.get(kind, _TYPES["file"]),
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(_MODES.get(entry.type, 0) | entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": bodies.moment(entry.modified),
        "metadata": metadata(entry),
        **link,
    }


def _events(batch: Batch, data: bytes) -> list[dict[str, object]]:
    if batch.dropped:
        raise Rejection("limited", "changes were lost, as they were not read in time")
    return [
        {
            "name": each.name,
            "type": f"EVENT_TYPE_{'CHMOD' if each.type == 'attributes' else each.type.upper()}",
            **({"entry": _describe(each.entry)} if each.entry else {}),
        }
        for each in handlers.changes(batch, data).changes
    ]


def _require_open(batch: Batch) -> None:
    if batch.exit:
        raise Rejection("conflict", batch.exit.error or "the watch was removed")
