"""Connections to PostgreSQL, and its errors."""

import base64
import contextlib
import hashlib
import hmac
import os
import ssl
from collections.abc import AsyncIterator
from typing import Any

import asyncpg  # type: ignore[import-untyped]

from fleetspec.scheduler.stores.driver import Fault
from fleetspec.scheduler.system.refusal import describe

Session = Any  # asyncpg.Connection, which has no types
ServerError: Any = asyncpg.PostgresError

_OLDEST = 15
# Rows print the same whatever the server's defaults are, and only our own deadlines apply.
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
# Classes of SQLSTATE: connection, rollback, resources, a lock, shutdown.
_PASSING = ("08", "40", "53", "55P03", "57")


@contextlib.asynccontextmanager
async def connected(url: str, **login: str) -> AsyncIterator[Session]:
    try:
        session = await asyncpg.connect(
            url.strip(), timeout=None, server_settings=_SETTINGS, **login
        )
    except ssl.SSLCertVerificationError as error:
        message = f"PostgreSQL's certificate is refused: {error.verify_message}"
        raise Fault("unavailable", f"{message}; check `sslrootcert` in the `url`") from None
    except FileNotFoundError:
        raise Fault(
            "invalid",
            "its `url` names a certificate or key file that this host lacks; for the host's own "
            "authorities, write sslrootcert=/etc/ssl/certs/ca-certificates.crt",
        ) from None
    except asyncpg.UndefinedObjectError as error:
        # The driver takes any parameter that it does not know for a setting of the server's.
        raise Fault("invalid", f"PostgreSQL: {error.message}; take it out of the `url`") from None
    except OSError as error:
        message = f"PostgreSQL is out of reach: {describe(error)}; check that it runs"
        raise Fault("unavailable", message) from None
    try:
        if session.get_server_version().major < _OLDEST:
            raise Fault("invalid", f"the server is older than PostgreSQL {_OLDEST}; upgrade it")
        yield session
    finally:
        session.terminate()  # this rolls back, and never waits for a server that hangs


def explain(error: Exception) -> Fault | None:
    state = getattr(error, "sqlstate", None) or ""
    said = getattr(error, "message", None) or str(error)  # without DETAIL, which quotes rows
    if isinstance(error, asyncpg.ClientConfigurationError):
        return Fault("invalid", f"its `url` is not usable: {said}; correct the secret")
    lost = isinstance(error, ConnectionError | asyncpg.InterfaceError)
    if lost or state.startswith(_PASSING) or "tuple concurrently" in said:
        return Fault("unavailable", f"PostgreSQL: {said}; try again")
    if state.startswith(("28", "3D", "42501")):
        return Fault(
            "failed", f"PostgreSQL: {said}; check the `url` and its rights in docs/stores.md"
        )
    return Fault("failed", f"PostgreSQL: {said}") if state else None


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def verifier(password: str, iterations: int = 4096) -> str:
    """What the server stores. Sending this keeps the password out of its statement log."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, iterations)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = (salt, stored, hmac.digest(salted, b"Server Key", "sha256"))
    text = "SCRAM-SHA-256${}:{}${}:{}".format(
        iterations, *(base64.b64encode(p).decode() for p in parts)
    )
    return literal(text)
