"""Opens PostgreSQL connections, and translates their errors."""

import base64
import contextlib
import hashlib
import hmac
import os
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlencode, urlsplit

import asyncpg  # type: ignore[import-untyped]

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.driver import DriverError
from fleetspec.scheduler.stores.records import Store
from fleetspec.scheduler.system.errors import describe

Session = Any  # asyncpg.Connection, which has no types
ServerError: Any = asyncpg.PostgresError

_MIN_VERSION = 15
# These settings make row text independent of the server's defaults, and disable its timeouts.
_SETTINGS = {
    "application_name": "fleetspec",
    "search_path": "",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "lc_monetary": "C",
    "xmloption": "content",
    "standard_conforming_strings": "on",
    "quote_all_identifiers": "off",
    "row_security": "off",
    "check_function_bodies": "off",
    "synchronous_commit": "on",
    "default_transaction_isolation": "read committed",
    "jit": "off",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "lock_timeout": "10s",
    "client_connection_check_interval": "1s",
}
# asyncpg does not know these client parameters, and would send them to the server as settings.
_LIBPQ_ONLY = (
    *("channel_binding", "connect_timeout", "gssencmode", "sslcompression", "sslsni"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("fallback_application_name", "load_balance_hosts"),
)
# These SQLSTATEs are worth a retry: connection, rollback, resources, lock timeout and shutdown.
_TRANSIENT = ("08", "40", "53", "55P03", "57")


@contextlib.asynccontextmanager
async def connected(store: Store, **login: str) -> AsyncIterator[Session]:
    try:
        session = await asyncpg.connect(**_arguments(store), server_settings=_SETTINGS, **login)
    except TimeoutError:
        message = "PostgreSQL did not answer in time; check the server and any `connect_timeout`"
        raise DriverError("unavailable", message) from None
    except ssl.SSLCertVerificationError as error:
        raise DriverError("unavailable", probe.untrusted(error)) from None
    except FileNotFoundError:
        message = "its `url` names a certificate or key file that this host lacks; install it"
        raise DriverError("invalid", message) from None
    except asyncpg.UndefinedObjectError as error:
        # asyncpg sends every URL parameter that it does not know to the server as a setting.
        message = f"PostgreSQL: {error.message}; take it out of the `url`"
        raise DriverError("invalid", message) from None
    except OSError as error:
        if "rejected SSL upgrade" in str(error):
            raise DriverError("invalid", probe.NO_TLS) from None
        message = f"PostgreSQL is out of reach: {describe(error)}; check that it runs"
        raise DriverError("unavailable", message) from None
    try:
        if session.get_server_version().major < _MIN_VERSION:
            message = f"the server is older than PostgreSQL {_MIN_VERSION}; upgrade it"
            raise DriverError("invalid", message)
        yield session
    finally:
        session.terminate()  # this rolls back, and never waits for a server that hangs


def _arguments(store: Store) -> dict[str, object]:
    """Translates the URL for asyncpg, which by default would accept any certificate or none."""
    mode, authorities = naming.tls(store)
    given = store_urls.parameters(store.url)
    timeout = int(given.get("connect_timeout", 0))
    given = {key: value for key, value in given.items() if key not in _LIBPQ_ONLY}
    tls: str | ssl.SSLContext | None = mode
    if mode == "verify-full":
        if {key for key in given if key.startswith("ssl")} <= {"sslmode", "sslrootcert"}:
            tls = probe.tls_context(mode, authorities)
        else:
            # asyncpg loads a client certificate or a revocation list only into its own context.
            tls = None
            given |= {"sslmode": mode, "sslrootcert": probe.authorities_file(authorities)}
    dsn = urlsplit(store.url.strip())._replace(query=urlencode(given)).geturl()
    return {"dsn": dsn, "ssl": tls, "timeout": timeout if timeout > 0 else None}


def translate_error(error: Exception) -> DriverError | None:
    state = getattr(error, "sqlstate", None) or ""
    detail = getattr(error, "message", None) or str(error)  # without DETAIL, which quotes rows
    if isinstance(error, asyncpg.ClientConfigurationError):
        return DriverError("invalid", f"its `url` is not usable: {detail}; correct the secret")
    lost = isinstance(error, ConnectionError | asyncpg.InterfaceError)
    if lost or state.startswith(_TRANSIENT) or "tuple concurrently" in detail:
        return DriverError("unavailable", f"PostgreSQL: {detail}; try again")
    if state.startswith(("28", "3D", "42501")):
        message = f"PostgreSQL: {detail}; check the `url` and its rights in docs/stores.md"
        return DriverError("failed", message)
    return DriverError("failed", f"PostgreSQL: {detail}") if state else None


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def verifier(password: str, iterations: int = 4096) -> str:
    """Returns a SCRAM verifier as an SQL literal, which keeps the password out of server logs."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (salt, stored, hmac.digest(salted, b"Server Key", "sha256"))
    encoded = (base64.b64encode(part).decode() for part in parts)
    return literal("SCRAM-SHA-256${}:{}${}:{}".format(iterations, *encoded))
