"""Manages roles and whole schemas, which is the only work done with the operator's privileges.

Reading, loading or even dropping a table can run SQL that the agent defined, and that SQL can undo
a SET ROLE. Such work therefore logs in as a maintenance role that has only the agent's privileges.
"""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Sequence

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import naming
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres import extensions, sessions
from fleetspec.scheduler.stores.postgres.sessions import Session, literal, verifier
from fleetspec.scheduler.stores.records import Store

MAX_CONNECTIONS = 20

# These SQLSTATEs mean that another instance changed the same object or catalog row concurrently.
_RACES = ("23505", "42710", "42P06", "XX000", "40P01")
_login_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
# The servers that have refused a hashed password, as Neon does.
_needs_plaintext: set[store_urls.Server] = set()


class Roles:
    """Manages one instance's roles in one database, through the operator's session."""

    def __init__(self, session: Session, stores: Sequence[Store]) -> None:
        self.session = session
        self._stores = stores
        self._database = naming.server(stores[0]).database
        self.schemas = list(dict.fromkeys(naming.place(store) for store in stores))
        self.agent = naming.user(stores[0])
        self.maintenance_role = f"{self.agent}_k"
        self._shared_role = None
        if naming.is_shared(stores[0]):
            self._shared_role = f"fleetspec_shared_{naming.tag(self._database, self.schemas[0])}"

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
        return await extensions.schemas(self.session, self._shared_role or self.agent)

    async def set_password(
        self, password: str, extension_schemas: Sequence[str], mark: str
    ) -> None:
        agent = quoted(self.agent)
        path = ", ".join(map(quoted, [*self.schemas, "public", *extension_schemas]))
        setup = f"ALTER ROLE {agent} SET search_path = {path}"
        setup += f"; COMMENT ON ROLE {agent} IS {literal(mark)}"
        if self._shared_role:
            # What one instance creates then belongs to all of them, and outlives that instance.
            setup += f"; ALTER ROLE {agent} SET role = {quoted(self._shared_role)}"
        await self._allow_login(self.agent, password, setup)

    async def fence(self) -> None:
        await self.end_sessions(self.agent)  # A session may hold a lock on the role.
        await self.session.execute(f"ALTER ROLE {quoted(self.agent)} NOLOGIN PASSWORD NULL")
        await self.end_sessions(self.agent)

    async def end_sessions(self, role: str) -> None:
        ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1"
        while await self.session.fetch(ending, role):
            await asyncio.sleep(0.01)

    @contextlib.asynccontextmanager
    async def as_agent(self) -> AsyncIterator[Session]:
        """Yields a session of the maintenance role, which has the agent's privileges.

        That role can log in only while this connects, so the agent's SQL cannot take it over.
        """
        role, password = self.maintenance_role, os.urandom(24).hex()
        alter_role = f"SET LOCAL synchronous_commit = off; ALTER ROLE {quoted(role)}"
        async with contextlib.AsyncExitStack() as stack:
            async with _login_locks.setdefault(role, asyncio.Lock()):
                await self._allow_login(role, password, f"{alter_role} RESET ALL", iterations=1)
                connection = sessions.connected(self._stores[0], user=role, password=password)
                session = await stack.enter_async_context(connection)
                await self.session.execute(f"{alter_role} NOLOGIN PASSWORD NULL")
            await session.execute(f"SET ROLE {quoted(self.agent)}")
            yield session

    async def erase(self) -> None:
        await self.fence()
        await self.end_sessions(self.maintenance_role)
        both = f"{quoted(self.agent)}, {quoted(self.maintenance_role)}"
        async with self.as_agent() as session:
            if self._shared_role:
                heir = quoted(self._shared_role)
                await session.execute(f"RESET ROLE; REASSIGN OWNED BY {both} TO {heir}")
            else:
                await session.execute(f"RESET ROLE; DROP OWNED BY {both} CASCADE")
        await self.end_sessions(self.maintenance_role)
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
            raise DriverError(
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
        if self._shared_role and not await self._has_role(self._shared_role):
            await self._create_shared_role(self._shared_role)
        if not await self.exist():
            membership = f"IN ROLE {quoted(self._shared_role)}" if self._shared_role else ""
            await self._create_role(self.agent, f"CONNECTION LIMIT {MAX_CONNECTIONS} {membership}")
            await self._create_role(self.maintenance_role, f"IN ROLE {agent}")
        may_connect = "SELECT has_database_privilege($1::name, current_database(), 'CONNECT')"
        if not await session.fetchval(may_connect, self.agent):
            await session.execute(f"GRANT CONNECT ON DATABASE {quoted(self._database)} TO {agent}")
        await extensions.grant_usage(session, self._shared_role or self.agent)
        if any(store.type == "pgvector" for store in self._stores):
            await extensions.require_pgvector(session, self._shared_role or self.agent)
        for schema in [] if self._shared_role else self.schemas:
            owner = await self._owner(schema)
            if owner is None:
                await session.execute(f"CREATE SCHEMA {quoted(schema)} AUTHORIZATION {agent}")
            elif owner != self.agent:
                message = f"the schema {schema} exists, and belongs to {owner}; change `schema`"
                raise DriverError("invalid", message)

    async def _owner(self, schema: str) -> str | None:
        query = "SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = $1"
        owner: str | None = await self.session.fetchval(query, schema)
        return owner

    async def _create_shared_role(self, shared_role: str) -> None:
        """Creates the shared role. Its grants are made only once, so later revocations last."""
        if await self._has_role(f"{await self._owner(self.schemas[0])}_k"):
            message = f"the schema {self.schemas[0]} is an instance's; change `schema`"
            raise DriverError("invalid", message)
        await self._create_role(shared_role)
        schema, to = quoted(self.schemas[0]), f"TO {quoted(shared_role)}"
        await self.session.execute(
            f"CREATE SCHEMA IF NOT EXISTS {schema}; GRANT USAGE, CREATE ON SCHEMA {schema} {to};"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} {to};"
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} {to}"
        )
