"""Parses the URL of a database store, in the same way for `plan` and for hosts."""

import ipaddress
import re
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

TlsMode = Literal["disable", "prefer", "verify-full"]

# These modes all count as verify-full, because the weaker ones would accept an impostor.
_VERIFIED = ("allow", "require", "verify-ca", "verify-full")


class BadUrl(Exception):
    """A store's URL is unusable. The message never quotes the URL, which holds a password."""


class Server(NamedTuple):
    scheme: str
    host: str
    port: int
    database: str  # empty for Chroma, where each instance has its own

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class Tls(NamedTuple):
    mode: TlsMode
    authorities: str = ""  # the path of a CA bundle on the host; empty for the system's bundle


def server(store_type: str, url: str) -> Server:
    if store_type == "chroma":
        return _chroma_server(url)
    redis = store_type == "redis"
    schemes = ("redis", "rediss") if redis else ("postgresql", "postgres")
    try:
        parts = urlsplit(url.strip())
        port = parts.port or (6379 if redis else 5432)
        database = unquote(parts.path.removeprefix("/"))
        database = str(int(database or 0)) if redis else database
        # These parameters would connect the host to a different database than the guest.
        overrides = {"host", "port", "db", "dbname", "database"} & parameters(url).keys()
        host = parts.hostname or ""
        is_one_host = host and not set(host) & set(",%")
        if parts.scheme in schemes and is_one_host and database and not overrides:
            return Server(parts.scheme, host, port, database)
    except ValueError:
        pass  # The ValueError's message may quote the password.
    raise BadUrl(
        f"its `url` is not {schemes[0]}://USER:PASSWORD@HOST:PORT/DATABASE, with one host and a "
        "percent-encoded password; correct the secret"
    )


def _chroma_server(url: str) -> Server:
    try:
        parts = urlsplit(url.strip())
        port = parts.port or (443 if parts.scheme == "https" else 80)
        host = parts.hostname or ""
        is_bare = parts.path in ("", "/") and not parts.fragment
        if parts.scheme in ("https", "http") and re.fullmatch(r"[\w.:-]+", host) and is_bare:
            return Server(parts.scheme, host, port, "")
    except ValueError:
        pass  # The ValueError's message may quote the password.
    raise BadUrl(
        "its `url` is not https://USER:PASSWORD@HOST:PORT or https://:TOKEN@HOST:PORT, with no "
        "path and a percent-encoded password; correct the secret"
    )


def tls(store_type: str, url: str) -> Tls:
    """Return the TLS settings, and validate the URL's parameters. The default is verify-full."""
    scheme, given = server(store_type, url).scheme, parameters(url)
    written = given.get("sslmode")
    if written not in (None, "disable", "prefer", *_VERIFIED):
        raise BadUrl("the `sslmode` in its `url` is unknown; write verify-full, prefer or disable")
    allows_plain = written in ("disable", "prefer")
    if store_type == "chroma":
        _check_chroma(url, allows_plain=allows_plain)
        if scheme == "http":
            return Tls("disable")
    elif scheme == "redis":
        if not allows_plain:
            raise BadUrl(
                "redis:// sends passwords and data in the clear; use rediss://, or add "
                "?sslmode=disable to its `url` if you trust the network"
            )
        return Tls("disable")
    elif scheme == "rediss":
        if given.keys() & {"ssl_cert_reqs", "ssl_check_hostname"} and written != "prefer":
            raise BadUrl(
                "its `url` has `ssl_cert_reqs` or `ssl_check_hostname`; remove them, or write "
                "sslmode=prefer to leave the certificate unchecked"
            )
        if written == "disable":
            raise BadUrl("its `url` has both rediss:// and sslmode=disable; remove one")
    else:
        _check_libpq_parameters(given, verified=not allows_plain)
    if allows_plain:
        return Tls("disable" if written == "disable" else "prefer")
    authorities = given.get("ssl_ca_certs" if scheme == "rediss" else "sslrootcert", "")
    return Tls("verify-full", "" if authorities == "system" else authorities)


def _check_chroma(url: str, *, allows_plain: bool) -> None:
    target, given, password = _chroma_server(url), parameters(url), login(url)[1]
    if given.keys() - {"sslmode", "sslrootcert"}:
        raise BadUrl("its `url` has a parameter other than `sslmode` and `sslrootcert`; remove it")
    if not password.isprintable():
        raise BadUrl("the password in its `url` has a control character; correct the secret")
    if not password and (login(url)[0] or not target.is_loopback):
        raise BadUrl(
            "its `url` has no password, and any agent that reaches a bare Chroma server can read "
            "every instance's data; put the server behind a proxy that asks for one, and write "
            "https://USER:PASSWORD@HOST or https://:TOKEN@HOST"
        )
    if target.scheme == "https":
        if given.get("sslmode") == "disable":
            raise BadUrl("its `url` has both https:// and sslmode=disable; remove one")
    elif not allows_plain and (given or not target.is_loopback):
        raise BadUrl(
            "http:// sends passwords and data in the clear; use https://, or add "
            "?sslmode=disable to its `url` if you trust the network"
        )


def _check_libpq_parameters(given: dict[str, str], *, verified: bool) -> None:
    # The host's client has no channel binding. A verified certificate also rules out an impostor.
    if given.get("channel_binding") == "require" and not verified:
        raise BadUrl(
            "its `url` has channel_binding=require, but its `sslmode` does not verify the server; "
            "write sslmode=verify-full"
        )
    if given.get("gssencmode") == "require":
        raise BadUrl("its `url` has gssencmode=require, but hosts encrypt only with TLS; remove it")
    if not re.fullmatch(r"-?[0-9]{1,9}", given.get("connect_timeout", "0")):
        raise BadUrl("the `connect_timeout` in its `url` is not valid; write whole seconds")


def login(url: str) -> tuple[str, str]:
    """Return the operator's user name and password."""
    parts, given = urlsplit(url.strip()), parameters(url)
    user = unquote(parts.username or "") or given.get("user") or given.get("username", "")
    return user, unquote(parts.password or "") or given.get("password", "")


def parameters(url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(url.strip()).query))
