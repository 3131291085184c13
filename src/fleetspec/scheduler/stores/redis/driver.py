"""The Redis driver. A restore loads keys under a staging prefix, and then renames them."""

import contextlib
import hashlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.stores.redis import dump, scripts
from fleetspec.scheduler.stores.redis.session import Session, Word, connected, glob, translate_error

FAMILY = dump.FAMILY
diff = dump.diff

# An agent may run only commands that name their keys. SCAN, KEYS, RANDOMKEY, tracking and search
# ignore ACL key patterns. COPY and MOVE reach other databases, which no capture or erasure covers.
_CATEGORIES = "string hash list set sortedset stream bitmap hyperloglog geo json transaction"
_COMMANDS = """
    del unlink exists type touch rename renamenx dump
    expire pexpire expireat pexpireat expiretime pexpiretime ttl pttl persist
    publish subscribe unsubscribe psubscribe punsubscribe
    eval evalsha eval_ro evalsha_ro script|load script|exists
    auth hello ping echo quit reset time command client|id client|getname client|setname
"""
_MARKS = f"{naming.STAGING}marks"  # a hash, by ACL user


class Driver:
    def __init__(self, stores: Sequence[Store]) -> None:
        (self._store,) = stores

    @property
    def _staging_prefix(self) -> str:
        return f"{naming.STAGING}{naming.tag(naming.place(self._store))}:"

    def translate_error(self, error: Exception) -> DriverError | None:
        return translate_error(error)

    async def grant(self, password: str, keep_sessions: bool, mark: str) -> None:
        user, pattern = naming.user(self._store), glob(naming.place(self._store))
        async with connected(self._store) as session:
            _, flags, *_ = await session.acl("GETUSER", "default") or (None, [])
            if b"on" in flags and b"nopass" in flags:
                raise probe.Unsafe(probe.OPEN_REDIS)
            known = {name.decode() for name in await session.acl("CAT")}
            await session.acl(
                *("SETUSER", user, "reset", "resetchannels", "on"),
                f"#{hashlib.sha256(password.encode()).hexdigest()}",
                *(f"~{pattern}", f"&{pattern}"),
                *(f"+@{name}" for name in _CATEGORIES.split() if name in known),
                *("-@dangerous", "-@admin"),
                *(f"+{name}" for name in _COMMANDS.split()),
                f"+select|{naming.server(self._store).database}",
            )
            # Only Redis 7.2 and later have this command.
            await session.call_optional("ACL", "SETUSER", user, "+client|setinfo")
            if not keep_sessions:
                await session.call("CLIENT", "KILL", "USER", user)
            await session.call_optional("ACL", "SAVE")
            if mark:  # A full server refuses this, and must still admit the agent.
                await session.call_optional("HSET", _MARKS, user, mark)

    async def erase(self) -> None:
        async with connected(self._store) as session:
            await self._fence(session)
            if not naming.is_shared(self._store):
                await session.delete(naming.place(self._store))
                await session.delete(self._staging_prefix)
            await session.call("HDEL", _MARKS, naming.user(self._store))

    @contextlib.asynccontextmanager
    async def point(self, files: Mapping[str, Path]) -> AsyncIterator[dump.Point]:
        async with connected(self._store) as session:
            yield dump.Point(session, self._store, files.get(self._store.name))

    async def stage(self, captures: Mapping[str, Path], token: str) -> None:
        async with connected(self._store) as session:
            if not await self._switched(session, token):
                await self._stage(session, captures[self._store.name], token)

    async def switch(self, captures: Mapping[str, Path], token: str) -> None:
        stage, prefix = f"{self._staging_prefix}stage:", naming.place(self._store)
        async with connected(self._store) as session:
            if await self._switched(session, token):
                return
            await self._stage(session, captures[self._store.name], token)
            await self._fence(session)
            # The keys are listed first, so that the script does not block the server for a scan.
            async for keys in session.scan(prefix):
                await session.call("SADD", f"{stage}live", *keys)
            marks = [f"{stage}{name}" for name in ("names", "live", "token")]
            marks.append(f"{self._staging_prefix}token")
            arguments = (f"{stage}key:", prefix, token)
            if not await session.call("EVAL", scripts.SWITCH, len(marks), *marks, *arguments):
                await session.delete(stage)
                message = "the server evicted some staged keys; give it more memory, and try again"
                raise DriverError("unavailable", message)
            await session.call_optional("WAITAOF", 1, 0, 1500)  # the usual fsync is once a second

    async def discard(self) -> None:
        async with connected(self._store) as session:
            await session.delete(f"{self._staging_prefix}stage:")

    async def _fence(self, session: Session) -> None:
        user = naming.user(self._store)
        try:
            await session.acl("DELUSER", user)
        except probe.Unsafe:
            # An instance that such a server never admitted must still be erasable.
            if user.encode() in await session.acl("USERS"):
                raise
        await session.call_optional("ACL", "SAVE")

    async def _switched(self, session: Session, token: str) -> bool:
        return bool(await session.call("GET", f"{self._staging_prefix}token") == token.encode())

    async def _stage(self, session: Session, capture: Path, token: str) -> None:
        """Loads keys without expiries, which the switch sets, so that a missing key is an error."""
        stage = f"{self._staging_prefix}stage:"
        if (await session.call("GET", f"{stage}token") or b"").startswith(f"{token} ".encode()):
            return
        await session.call("UNLINK", f"{stage}token")
        await session.delete(stage)
        count = 0
        for batch in filter(None, dump.batches(capture)):
            commands: list[tuple[Word, ...]] = []
            for key in batch:
                expiry = key.expiry if key.persistent else max(key.expiry, 0)
                commands.append(("RESTORE", f"{stage}key:".encode() + key.name, 0, key.payload))
                commands.append(("HSET", f"{stage}names", key.name, expiry))
            await session.call_all(commands)
            await _verify_staged(session, f"{stage}key:", batch)
            count += len(batch)
        await session.call("SET", f"{stage}token", f"{token} {count}")


async def marks(store: Store) -> dict[str, str]:
    found, cursor = dict[str, str](), None
    async with connected(store) as session:
        while cursor != b"0":
            cursor, page = await session.call("HSCAN", _MARKS, cursor or 0, "COUNT", 1000)
            words = [word.decode(errors="replace") for word in page]
            found |= dict(zip(words[::2], words[1::2], strict=True))
    return found


async def _verify_staged(session: Session, prefix: str, batch: list[dump.Key]) -> None:
    expected = {key.name: (key.kind, key.persistent) for key in batch if key.persistent}
    found: dict[bytes, tuple[bytes, bytes]] = {}
    async for keys in dump.read(session, prefix, list(expected), payloads=False):
        found |= {key.name: (key.kind, key.persistent) for key in keys}
    if found != expected:
        message = "what was loaded differs from the capture; check for evictions"
        raise DriverError("damaged", message)
