"""Checks that a store's server is safe to give to agents. It changes nothing on the server.

`plan` runs this file on a host that has an older scheduler or none, and so no client library.
It must therefore import only the standard library.
"""

import base64
import contextlib
import functools
import hashlib
import hmac
import http.client
import json
import os
import socket
import ssl
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

SSL_REQUEST = struct.pack("!II", 8, 80877103)
PUBLIC_MAY_CREATE = (
    "SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = 'public' "
    "AND pg_catalog.has_schema_privilege('public', oid, 'CREATE')"
)
OPEN_SCHEMA = (
    "PUBLIC may create objects in the schema public, which is on every agent's search path; "
    "run REVOKE CREATE ON SCHEMA public FROM PUBLIC in that database"
)
OPEN_REDIS = (
    "the server's default user needs no password, so any agent could reach every key; set "
    "`requirepass`, or turn that user off"
)
OPEN_CHROMA = (
    "the server answers without a password, so any agent that reaches it could read and erase "
    "every instance's data; have the proxy in front of it ask for one on every path"
)
NOT_CHROMA = (
    "the server does not answer as Chroma 1.5.9 or later does; correct the `url`, or upgrade it"
)
CHROMA_DATABASES = "/api/v2/tenants/default_tenant/databases"
# A server that is recent enough answers this with its own "not found", in JSON.
CHROMA_LOOKUP = (
    f"{CHROMA_DATABASES}/default_database/collections/by-id/00000000-0000-0000-0000-000000000000"
)
NO_ACL = (
    "the server does not let the operator manage users with ACL SETUSER and ACL DELUSER, and each "
    "instance needs its own user; give the operator +@all, or use another server if this one "
    "forbids those commands, as ElastiCache does"
)
NO_TLS = (
    "the server offers no TLS; turn it on, or add sslmode=disable to the `url` if you trust the "
    "network"
)
NO_AUTHORITIES = "this host cannot read the file of certificate authorities that the `url` names"

_TIMEOUT_SECONDS = 5
_MAX_MESSAGE_BYTES = 2**16
_ACCEPTED, _CLEARTEXT, _MD5, _SASL = 0, 3, 5, 10  # PostgreSQL's authentication requests


class Unsafe(Exception):
    """The server must not be used. The message holds no secret."""


class Denied(Exception):
    """The server answered with an error, or asked for a login method that this client lacks."""


class Endpoint(NamedTuple):
    host: str
    port: int
    database: str
    mode: str  # disable, prefer or verify-full
    authorities: str


def authorities_file(named: str) -> str:
    return named or os.environ.get("SSL_CERT_FILE") or "/etc/ssl/certs/ca-certificates.crt"


def tls_context(mode: str, authorities: str) -> ssl.SSLContext:
    if mode != "verify-full":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    path = authorities_file(authorities)
    try:
        return _verifying_context(path, os.stat(path).st_mtime_ns)
    except OSError:
        raise Unsafe(NO_AUTHORITIES) from None


@functools.lru_cache(maxsize=16)
def _verifying_context(path: str, modified: int) -> ssl.SSLContext:
    """Contexts are cached because parsing the system's CA bundle takes longer than a wake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(path)
    return context


def untrusted(error: ssl.SSLCertVerificationError) -> str:
    return (
        f"the server's certificate is refused ({error.verify_message}); it must name the host in "
        "the `url`, and its authority must be installed on this host or named in `sslrootcert`"
    )


def require_passwords(endpoint: Endpoint, agent: str, operator: str) -> None:
    """Raises `Unsafe` if this host can log in without a valid password, with or without TLS.

    Guests connect from the host's address, so they could do the same.
    """
    attempts = [
        ("an agent's role", agent, endpoint.database, os.urandom(16).hex()),
        # No password is sent for these real accounts, because a wrong one could lock them.
        ("the operator's role", operator, endpoint.database, None),
        ("the role postgres", "postgres", endpoint.database, None),
        ("the role postgres", "postgres", "postgres", None),
    ]
    for mode in ("prefer", "disable"):
        for who, user, database, password in attempts:
            target = endpoint._replace(mode=mode, database=database)
            # A server may hang up on a transport or a role that it does not serve.
            with contextlib.suppress(Denied, ConnectionResetError, ssl.SSLError):
                with _postgres(target) as connection:
                    _log_in(connection, user, database, password)
                raise Unsafe(
                    f"the server lets this host log in as {who} without its password, so any "
                    "agent could too; use scram-sha-256 for the hosts in pg_hba.conf"
                )


@contextlib.contextmanager
def _postgres(endpoint: Endpoint) -> Iterator[socket.socket]:
    with socket.create_connection((endpoint.host, endpoint.port), _TIMEOUT_SECONDS) as connection:
        if endpoint.mode != "disable":
            connection.sendall(SSL_REQUEST)
            if _read(connection, 1) == b"S":
                with _secured(connection, endpoint) as secured:
                    yield secured
                return
            if endpoint.mode == "verify-full":
                raise Unsafe(NO_TLS)
        yield connection


def _secured(connection: socket.socket, endpoint: Endpoint) -> socket.socket:
    context = tls_context(endpoint.mode, endpoint.authorities)
    try:
        return context.wrap_socket(connection, server_hostname=endpoint.host)
    except ssl.SSLCertVerificationError as error:
        raise Unsafe(untrusted(error)) from None


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError("the server hung up")
        data += more
    return data


def _send(connection: socket.socket, kind: bytes, body: bytes) -> None:
    connection.sendall(kind + struct.pack("!I", len(body) + 4) + body)


def _receive(connection: socket.socket, *wanted: bytes) -> tuple[bytes, bytes]:
    while True:
        kind, size = struct.unpack("!cI", _read(connection, 5))
        if kind == b"E" or size > _MAX_MESSAGE_BYTES:
            raise Denied
        body = _read(connection, size - 4)
        if kind in wanted:
            return kind, body


def _challenge(connection: socket.socket) -> tuple[int, bytes]:
    body = _receive(connection, b"R")[1]
    return int.from_bytes(body[:4]), body[4:]


def _log_in(connection: socket.socket, user: str, database: str, password: str | None) -> None:
    """Returns once authentication passes. PostgreSQL checks that the role exists only later."""
    _send(connection, b"", b"\0\3\0\0" + f"user\0{user}\0database\0{database}\0\0".encode())
    method, salt = _challenge(connection)
    if method == _ACCEPTED:
        return
    if password is None or method not in (_CLEARTEXT, _MD5, _SASL):
        raise Denied
    if method == _CLEARTEXT:
        _send(connection, b"p", password.encode() + b"\0")
    elif method == _MD5:
        stored = hashlib.md5(f"{password}{user}".encode()).hexdigest().encode()
        _send(connection, b"p", f"md5{hashlib.md5(stored + salt).hexdigest()}\0".encode())
    else:
        _scram(connection, password)
    if _challenge(connection)[0] != _ACCEPTED:
        raise Denied


def _scram(connection: socket.socket, password: str) -> None:
    """SCRAM-SHA-256, as in RFC 5802. Nothing secret follows, so the server's proof is not read."""
    first = b"n=,r=" + os.urandom(18).hex().encode()
    _send(connection, b"p", b"SCRAM-SHA-256\0" + struct.pack("!I", len(first) + 3) + b"n,," + first)
    offer = _challenge(connection)[1]
    try:
        nonce, salt, rounds = (field[2:] for field in offer.split(b",")[:3])
        salted = hashlib.pbkdf2_hmac(
            "sha256", password.encode(), base64.b64decode(salt), int(rounds)
        )
    except ValueError:
        raise Denied from None
    final, key = b"c=biws,r=" + nonce, hmac.digest(salted, b"Client Key", "sha256")
    signed = hmac.digest(hashlib.sha256(key).digest(), b",".join((first, offer, final)), "sha256")
    proof = bytes(a ^ b for a, b in zip(key, signed, strict=True))
    _send(connection, b"p", final + b",p=" + base64.b64encode(proof))
    _challenge(connection)


def _check_postgres(endpoint: Endpoint, user: str, password: str) -> None:
    with _postgres(endpoint) as connection:
        require_passwords(endpoint, "fleetspec_probe", user)
        _log_in(connection, user, endpoint.database, password)
        _receive(connection, b"Z")
        _send(connection, b"Q", PUBLIC_MAY_CREATE.encode() + b"\0")
        has_row = _receive(connection, b"D", b"Z")[0] == b"D"
        _send(connection, b"X", b"")
    if has_row:
        raise Unsafe(OPEN_SCHEMA)


def _check_redis(endpoint: Endpoint, user: str, password: str) -> None:
    with socket.create_connection((endpoint.host, endpoint.port), _TIMEOUT_SECONDS) as plain:
        connection = plain if endpoint.mode == "disable" else _secured(plain, endpoint)
        with connection, connection.makefile("rb") as replies:

            def call(*words: str) -> bytes:
                parts = (b"$%d\r\n%b\r\n" % (len(w), w) for w in map(str.encode, words))
                connection.sendall(b"*%d\r\n%b" % (len(words), b"".join(parts)))
                return replies.readline(_MAX_MESSAGE_BYTES)

            if call("PING").startswith(b"+"):
                raise Unsafe(OPEN_REDIS)
            if not call("AUTH", user or "default", password).startswith(b"+"):
                raise Denied
            # A server that allows the command rejects this rule by name, and creates no user.
            reply = call("ACL", "SETUSER", "fleetspec_probe", "no-such-rule")
            if reply.startswith((b"-NOPERM", b"-ERR")) and b"SETUSER modifier" not in reply:
                raise Unsafe(NO_ACL)


def chroma_headers(user: str, password: str) -> dict[str, str]:
    """A password without a user is a bearer token."""
    if user:
        return {
            "Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
        }
    return {"Authorization": f"Bearer {password}"} if password else {}


def _get(endpoint: Endpoint, path: str, headers: dict[str, str]) -> tuple[int, bytes]:
    with socket.create_connection((endpoint.host, endpoint.port), _TIMEOUT_SECONDS) as plain:
        client = http.client.HTTPConnection(endpoint.host, endpoint.port)
        client.sock = plain if endpoint.mode == "disable" else _secured(plain, endpoint)
        try:
            client.request("GET", path, headers=headers)
            reply = client.getresponse()
            return reply.status, reply.read(_MAX_MESSAGE_BYTES)
        except http.client.HTTPException:
            raise ConnectionResetError(0, "it did not answer in HTTP") from None
        finally:
            client.close()


def require_chroma(endpoint: Endpoint, user: str, password: str) -> None:
    """Raises `Unsafe` if the server is open or too old. One on loopback may have no password."""
    for headers in ({}, chroma_headers(user, os.urandom(16).hex())) if password else ():
        status, body = _get(endpoint, CHROMA_LOOKUP, headers)
        if status < 300 or b"NotFoundError" in body:
            raise Unsafe(OPEN_CHROMA)
    status, body = _get(endpoint, CHROMA_LOOKUP, chroma_headers(user, password))
    if status in (401, 403):
        raise Denied
    if status >= 500 or status == 429:
        raise ConnectionResetError(0, f"it answered with status {status}")
    if b"NotFoundError" not in body:
        raise Unsafe(NOT_CHROMA)


def _check(store: dict[str, Any]) -> tuple[str, str]:
    endpoint = Endpoint(*store["endpoint"])
    try:
        if store["type"] == "redis":
            _check_redis(endpoint, *store["login"])
        elif store["type"] == "chroma":
            require_chroma(endpoint, *store["login"])
        else:
            _check_postgres(endpoint, *store["login"])
    except Unsafe as error:
        return "unsafe", str(error)
    except Denied:
        return "unknown", "the server refused the operator's login"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        return "unknown", f"the server is out of reach ({cause})"
    return "safe", ""


if __name__ == "__main__":
    with ThreadPoolExecutor(8) as pool:
        json.dump(list(pool.map(_check, json.load(sys.stdin))), sys.stdout)
