"""All that is done with the operator's rights: roles, and schemas as wholes.

Reading, filling or even dropping a table can run SQL that the agent defined, and such SQL can
undo a SET ROLE. So that work has a login of its own, the keeper, with only the agent's rights.
"""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Sequence

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres import extensions, sessions
from fleetspec.scheduler.stores.postgres.sessions import Session, literal, verifier
from fleetspec.scheduler.stores.records import Store

MOST_CONNECTIONS = 20

# Another instance made the same shared object, or changed the same catalog row, at the same time.
_RACES = ("23505", "42710", "42P06", "XX000", "40P01")
_logins: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
# The servers that have refused a hashed password, as Neon does.
_needs_plaintext: set[store_urls.Server] = set()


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

    async def extension_schemas(self) -> list[str]:
        return await extensions.schemas(self.session, self._sharers or self.agent)

    async def admit(self, password: str, extension_schemas: Sequence[str]) -> None:
        agent = quoted(self.agent)
        path = ", ".join(map(quoted, [*self.schemas, "public", *extension_schemas]))
        setup = f"ALTER ROLE {agent} SET search_path = {path}"
        if self._sharers:
            # What one instance creates then belongs to all of them, and outlives that instance.
            setup += f"; ALTER ROLE {agent} SET role = {quoted(self._sharers)}"
        await self._allow_login(self.agent, password, setup)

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
                setup = f"{quickly}; ALTER ROLE {keeper} RESET ALL"
                await self._allow_login(self.keeper, password, setup, iterations=1)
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

    async def _allow_login(
        self, role: str, password: str, setup: str, iterations: int = 4096
    ) -> None:
        """Runs `setup` and sets the password in one transaction, as a hash if the server allows."""
        statements = f"{setup}; ALTER ROLE {quoted(role)} LOGIN PASSWORD "
        server = naming.server(self._stores[0])
        if server not in _needs_plaintext:
            try:
                await self.session.execute(statements + verifier(password, iterations))
                return
            except sessions.ServerError as error:
                if "plaintext password" not in error.message:
                    raise
                _needs_plaintext.add(server)
        if naming.tls(self._stores[0]).mode != "verify-full":
            raise Fault(
                "invalid",
                "the server accepts only plaintext passwords for new roles, which are sent only "
                "over verified TLS; write sslmode=verify-full in the `url`",
            )
        await self.session.execute(statements + literal(password))

    async def _has_role(self, name: str) -> bool:
        return bool(await self.session.fetch("SELECT FROM pg_roles WHERE rolname = $1", name))

    async def _create_role(self, name: str, options: str = "") -> None:
        await self.session.execute(f"CREATE ROLE {quoted(name)} NOLOGIN {options}")
        if self.session.get_settings().is_superuser != "on":
            # The operator needs membership to give the role a schema and to end its sessions.
            # The keyword CURRENT_USER would crash some versions of Supabase's server.
            operator = await self.session.fetchval("SELECT current_user")
            await self.session.execute(f"GRANT {quoted(name)} TO {quoted(operator)}")

    async def _provision(self) -> None:
        session, agent = self.session, quoted(self.agent)
        if self._sharers and not await self._has_role(self._sharers):
            await self._share(self._sharers)
        if not await self.exist():
            membership = f"IN ROLE {quoted(self._sharers)}" if self._sharers else ""
            await self._create_role(self.agent, f"CONNECTION LIMIT {MOST_CONNECTIONS} {membership}")
            await self._create_role(self.keeper, f"IN ROLE {agent}")
        may_connect = "SELECT has_database_privilege($1::name, current_database(), 'CONNECT')"
        if not await session.fetchval(may_connect, self.agent):
            await session.execute(f"GRANT CONNECT ON DATABASE {quoted(self._database)} TO {agent}")
        await extensions.grant_usage(session, self._sharers or self.agent)
        if any(store.type == "pgvector" for store in self._stores):
            await extensions.require_pgvector(session, self._sharers or self.agent)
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
