"""Reaches a fleet through its ingress, with an operator's token in place of SSH and the spec."""

import contextlib
import functools
import http.client
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

import msgspec

from fleetspec.client.schedulers import checked_headers
from fleetspec.contract import control, workspace
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec.transport import is_cleartext
from fleetspec.ssh.errors import HostError, RefusedError, UnreachableError, printable

URL_VARIABLE, TOKEN_VARIABLE = "FLEETSPEC_URL", "FLEETSPEC_TOKEN"

_CONNECT_SECONDS = 20
_WORKSPACE_SECONDS = 3600
_CHUNK = 2**16


class _Rejection(msgspec.Struct):
    message: str


class RemoteResponse:
    def __init__(self, where: str, raw: http.client.HTTPResponse) -> None:
        self.status, self.headers, self._where, self._raw = raw.status, raw.headers, where, raw

    def chunks(self) -> Iterator[bytes]:
        with contextlib.suppress(http.client.HTTPException, OSError), self._raw as raw:
            while data := raw.read1(_CHUNK):
                yield data
            if not raw.length:
                return
        raise HostError(self._where, "the answer broke off before its end; ask again")

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def error(self) -> HostError:
        kind, body = self.headers.get(control.REFUSED_HEADER), self.read()
        with contextlib.suppress(msgspec.DecodeError):
            if kind == control.BY_SCHEDULER:
                refusal = msgspec.json.decode(body, type=control.Refusal)
                return RefusedError(self._where, refusal.code, refusal.message, refusal.owner)
            message = printable(msgspec.json.decode(body, type=_Rejection).message)
            if kind == "unauthorized":
                message = f"{TOKEN_VARIABLE} is not the token of one of its `operators`"
            return HostError(self._where, message)
        problem = f"it answered with status {self.status}, and not as fleetspec's ingress does"
        return HostError(self._where, f"{problem}; check {URL_VARIABLE}")


@dataclass(frozen=True)
class RemoteFleet:
    url: str
    token: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        url, token = os.environ[URL_VARIABLE].strip(), os.environ.get(TOKEN_VARIABLE, "").strip()
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and re.fullmatch(r"[!-~]+", url)) or re.search(r"[@?#]", url):
            raise UsageError(f"{URL_VARIABLE} is not an ingress's URL; write https://HOST:8443")
        if is_cleartext(url):
            raise UsageError(f"{URL_VARIABLE} would send your token unencrypted; use https://")
        if not re.fullmatch(r"[!-~]+", token):
            raise UsageError(f"{URL_VARIABLE} needs your operator's token; export {TOKEN_VARIABLE}")
        return cls(url.rstrip("/"), token)

    @functools.cached_property
    def hosts(self) -> dict[str, "RemoteHost"]:
        """The hosts that the operator can reach. None of them is declared lost."""
        response = self.send(self.url, "GET", "/v1/hosts", {}, None, _CONNECT_SECONDS)
        if response.status != 200:
            raise response.error()
        try:
            names = msgspec.json.decode(response.read(), type=list[str])
        except msgspec.DecodeError:
            raise FleetspecError(f"{self.url} is no ingress; check {URL_VARIABLE}") from None
        return {name: RemoteHost(name, self) for name in names}

    @property
    def living_hosts(self) -> list["RemoteHost"]:
        return list(self.hosts.values())

    def send(
        self,
        where: str,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | Iterator[bytes] | None,
        timeout: float,
    ) -> RemoteResponse:
        """`where` begins the message of an error."""
        parts = urlsplit(self.url)
        is_secure = parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        line = kind(parts.netloc, timeout=_CONNECT_SECONDS)
        try:
            line.connect()
        except OSError as error:
            is_untrusted = hasattr(error, "verify_message")
            remedy = "name its CA in SSL_CERT_FILE" if is_untrusted else f"check {URL_VARIABLE}"
            raise UnreachableError(self.url, f"{error.strerror or error}; {remedy}") from None
        try:
            line.sock.settimeout(timeout)
            sent = {**headers, "Authorization": f"Bearer {self.token}", "Connection": "close"}
            line.request(method, parts.path + path, body, sent)
            return RemoteResponse(where, line.getresponse())
        except (OSError, http.client.HTTPException):
            line.close()
            raise HostError(
                where, "no answer came, so the outcome is unknown; check `fleetspec audit`"
            ) from None


@dataclass(frozen=True)
class RemoteHost:
    """A host's scheduler, behind the ingress. It holds no connection between calls."""

    name: str
    fleet: RemoteFleet

    @property
    def host(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def call(
        self,
        call: control.Call[control.Request, control.Reply],
        request: control.Request | None = None,
        *,
        timeout: float = 120,
    ) -> control.Reply:
        path = f"/v1/hosts/{quote(self.name)}/control/{call.name}"
        body = msgspec.json.encode(call.request() if request is None else request)
        response = self.fleet.send(self.name, "POST", path, {}, body, timeout)
        if response.status != 200:
            raise response.error()
        try:
            return msgspec.json.decode(response.read(), type=call.reply)
        except msgspec.DecodeError as error:
            problem = f"cannot read its answer to {call.name} ({error})"
            raise HostError(self.name, f"{problem}; use the hosts' version of fleetspec") from None

    def channel(self) -> Self:
        return self

    def to_workspace(
        self, instance: str, frames: bytes | Iterator[bytes], *, passive: bool
    ) -> RemoteResponse:
        path = workspace.pipe_target(instance, passive=passive)
        response = self.fleet.send(self.name, "POST", path, {}, frames, _WORKSPACE_SECONDS)
        if response.status >= 300:
            raise response.error()
        return response

    def request(
        self,
        instance: str,
        method: str,
        target: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        *,
        timeout: float = 300,
    ) -> RemoteResponse:
        """Send a request to an agent. Its errors are returned, and the ingress's refusal raises."""
        name = "/".join(quote(part, safe="") for part in instance.split("/", 2))
        path = quote(target, safe=control.URL_CHARACTERS, errors="surrogateescape")
        sent = checked_headers(method, headers or {})
        response = self.fleet.send(
            self.name, method, f"/v1/agents/{name}/-{path}", sent, body, timeout
        )
        if control.REFUSED_HEADER in response.headers:
            raise response.error()
        return response
