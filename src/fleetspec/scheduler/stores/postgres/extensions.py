"""Makes extensions usable by agents when they are installed outside the schema `public`."""

from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.naming import quoted
from fleetspec.scheduler.stores.postgres import sessions
from fleetspec.scheduler.stores.postgres.sessions import Session

# A schema in which an agent can create objects is left out, because that agent could plant a
# function there for other agents to call.
_USABLE = """
SELECT nspname FROM pg_namespace n
WHERE oid IN (SELECT extnamespace FROM pg_extension) AND nspname NOT IN ('pg_catalog', 'public')
  AND has_schema_privilege($1::name, oid, 'USAGE')
  AND NOT EXISTS (
    SELECT FROM (
      SELECT grantee FROM aclexplode(nspacl) WHERE privilege_type = 'CREATE' UNION SELECT nspowner
    ) writers WHERE grantee = 0 OR pg_get_userbyid(grantee) ~ '^fleetspec_.+_[0-9a-f]{12}$'
  )
ORDER BY 1
"""
_NEEDS_GRANT = """
SELECT FROM pg_namespace WHERE nspname = 'extensions'
  AND oid IN (SELECT extnamespace FROM pg_extension)
  AND has_schema_privilege(oid, 'USAGE WITH GRANT OPTION')
  AND NOT has_schema_privilege($1::name, oid, 'USAGE')
"""
_PGVECTOR = """
SELECT nspname, has_schema_privilege($1::name, n.oid, 'USAGE')
FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace WHERE extname = 'vector'
"""


async def schemas(session: Session, role: str) -> list[str]:
    """Returns the schemas that follow `public` on the role's search path."""
    return [row[0] for row in await session.fetch(_USABLE, role)]


async def grant_usage(session: Session, role: str) -> None:
    """Lets the role use the schema `extensions`, which by convention holds nothing else.

    Other schemas are not granted, because they may also hold secrets or an application's functions.
    """
    if await session.fetch(_NEEDS_GRANT, role):
        await session.execute(f"GRANT USAGE ON SCHEMA extensions TO {quoted(role)}")


async def require_pgvector(session: Session, role: str) -> None:
    """Installs pgvector if it is missing, and checks that the role can use it."""
    if installed := await session.fetchrow(_PGVECTOR, role):
        schema, usable = installed
        if not usable:
            raise DriverError(
                "failed",
                "pgvector is in a schema that agents may not use; run GRANT USAGE ON SCHEMA "
                f"{quoted(schema)} TO PUBLIC, or move the extension to another schema",
            )
        return
    try:
        await session.execute("CREATE EXTENSION vector SCHEMA public")
    except sessions.ServerError as error:
        if error.sqlstate not in ("42501", "0A000", "58P01"):
            raise
        raise DriverError(
            "failed",
            f"the database lacks pgvector ({error.message}); install it on the server, and "
            "run CREATE EXTENSION vector as a superuser",
        ) from None
