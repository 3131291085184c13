"""All that is done with the operator's rights: roles, and schemas as wholes.

Reading, filling or even dropping a table can run SQL that the agent defined, and such SQL can
undo a SET ROLE. So that work has a login of its own, the keeper, with only the agent's rights.
"""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Sequence

from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres import sessions
from fleetspec.scheduler.stores.postgres.sessions import Session, verifier
from fleetspec.scheduler.stores.records import Store

MOST_CONNECTIONS = 20

# Another instance made the same shared object, or changed the same catalog row, at the same time.
_RACES = ("23505", "42710", "42P06", "XX000", "40P01")
_logins: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


class Roles:
    """The role of one instance in one database, through the operator's session."""

    def __init__(self, session: Session, stores: Sequence[Store]) -> None:
        self.session = session
        self._stores = stores
        self._database = naming.server(stores[0]).database
        self.schemas = list(dict.fromkeys(naming.place(store) for store in stores))
        self.agent = naming.user(stores[0])
        self.keeper = f"{self.agent}_k"
        self._sharers = None
        if naming.is_shared(stores[0]):
            self._sharers = f"fleetspec_shared_{naming.tag(self._database, self.schemas[0])}"

    async def exist(self) -> bool:
        return await self._has_role(self.agent)

    async def provision(self) -> None:
        for attempts_left in reversed(range(50)):
            try:
                await self.session.execute("BEGIN")
                await self._provision()
                await self.session.execute("COMMIT")
                return
            except sessions.ServerError as error:
                if error.sqlstate not in _RACES or not attempts_left:
                    raise
                await self.session.execute("ROLLBACK")

    async def admit(self, password: str) -> None:
        agent = quoted(self.agent)
        path = ", ".join(map(quoted, [*self.schemas, "public"]))
        await self.session.execute(
            f"ALTER ROLE {agent} LOGIN PASSWORD {verifier(password)};"
            f"ALTER ROLE {agent} SET search_path = {path};"
            # What one sharer makes then belongs to all, and outlives it.
            + (f"ALTER ROLE {agent} SET role = {quoted(self._sharers)}" if self._sharers else "")
        )

    async def fence(self) -> None:
        await self.end_sessions(self.agent)  # one of them may have locked the role
        await self.session.execute(f"ALTER ROLE {quoted(self.agent)} NOLOGIN PASSWORD NULL")
        await self.end_sessions(self.agent)

    async def end_sessions(self, role: str) -> None:
        ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1"
        while await self.session.fetch(ending, role):
            await asyncio.sleep(0.01)

    @contextlib.asynccontextmanager
    async def as_agent(self) -> AsyncIterator[Session]:
        """The keeper can log in only for this instant, so the agent's SQL cannot take it over."""
        keeper, password = quoted(self.keeper), os.urandom(24).hex()
        quickly = "SET LOCAL synchronous_commit = off"
        async with contextlib.AsyncExitStack() as stack:
            async with _logins.setdefault(self.keeper, asyncio.Lock()):
                await self.session.execute(
                    f"{quickly}; ALTER ROLE {keeper} RESET ALL;"
                    f"ALTER ROLE {keeper} LOGIN PASSWORD {verifier(password, iterations=1)}"
                )
                session = await stack.enter_async_context(
                    sessions.connected(self._stores[0], user=self.keeper, password=password)
                )
                await self.session.execute(f"{quickly}; ALTER ROLE {keeper} NOLOGIN PASSWORD NULL")
            await session.execute(f"SET ROLE {quoted(self.agent)}")
            yield session

    async def erase(self) -> None:
        await self.fence()
        await self.end_sessions(self.keeper)
        both = f"{quoted(self.agent)}, {quoted(self.keeper)}"
        async with self.as_agent() as session:
            if self._sharers:
                await session.execute(
                    f"RESET ROLE; REASSIGN OWNED BY {both} TO {quoted(self._sharers)}"
                )
            else:
                await session.execute(f"RESET ROLE; DROP OWNED BY {both} CASCADE")
        await self.end_sessions(self.keeper)
        await self.session.execute(f"DROP OWNED BY {both}; DROP ROLE {both}")

    async def _has_role(self, name: str) -> bool:
        return bool(await self.session.fetch("SELECT FROM pg_roles WHERE rolname = $1", name))

    async def _create_role(self, name: str, options: str = "") -> None:
        await self.session.execute(f"CREATE ROLE {quoted(name)} NOLOGIN {options}")
        if self.session.get_settings().is_superuser != "on":
            # To give it a schema, and to end its sessions.
            await self.session.execute(f"GRANT {quoted(name)} TO CURRENT_USER")

    async def _provision(self) -> None:
        session, agent = self.session, quoted(self.agent)
        if any(store.type == "pgvector" for store in self._stores):
            await self._provide_vectors()
        if self._sharers and not await self._has_role(self._sharers):
            await self._share(self._sharers)
        if not await self.exist():
            membership = f"IN ROLE {quoted(self._sharers)}" if self._sharers else ""
            await self._create_role(self.agent, f"CONNECTION LIMIT {MOST_CONNECTIONS} {membership}")
            await self._create_role(self.keeper, f"IN ROLE {agent}")
        may_connect = "SELECT has_database_privilege($1::name, current_database(), 'CONNECT')"
        if not await session.fetchval(may_connect, self.agent):
            await session.execute(f"GRANT CONNECT ON DATABASE {quoted(self._database)} TO {agent}")
        for schema in [] if self._sharers else self.schemas:
            owner = await self._owner(schema)
            if owner is None:
                await session.execute(f"CREATE SCHEMA {quoted(schema)} AUTHORIZATION {agent}")
            elif owner != self.agent:
                message = f"the schema {schema} exists, and belongs to {owner}; change `schema`"
                raise Fault("invalid", message)

    async def _owner(self, schema: str) -> str | None:
        query = "SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = $1"
        owner: str | None = await self.session.fetchval(query, schema)
        return owner

    async def _share(self, sharers: str) -> None:
        """Once, so that what the operator later revokes stays revoked."""
        if await self._has_role(f"{await self._owner(self.schemas[0])}_k"):
            raise Fault(
                "invalid", f"the schema {self.schemas[0]} is an instance's; change `schema`"
            )
        await self._create_role(sharers)
        schema, to = quoted(self.schemas[0]), f"TO {quoted(sharers)}"
        await self.session.execute(
            f"CREATE SCHEMA IF NOT EXISTS {schema}; GRANT USAGE, CREATE ON SCHEMA {schema} {to};"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} {to};"
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} {to}"
        )

    async def _provide_vectors(self) -> None:
        if await self.session.fetch("SELECT FROM pg_extension WHERE extname = 'vector'"):
            return
        try:
            await self.session.execute("CREATE EXTENSION vector SCHEMA public")
        except sessions.ServerError as error:
            if error.sqlstate not in ("42501", "0A000", "58P01"):
                raise
            raise Fault(
                "failed",
                f"the database lacks pgvector ({error.message}); install it on the server, and "
                "run CREATE EXTENSION vector as a superuser",
            ) from None
