"""The credentials of calls to services: fixed headers, and OAuth 2 tokens that the host renews."""

import asyncio
import base64
import collections
import contextlib
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Annotated
from urllib.parse import quote_plus

import aiohttp
import msgspec

from fleetspec.contract.host import fingerprint
from fleetspec.contract.risk import OAuthConfig
from fleetspec.scheduler.actions.errand import Denied
from fleetspec.scheduler.gateway.masking import Mask
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.errors import UNTRUSTED, describe
from fleetspec.scheduler.system.release import Agent

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_MAX_REPLY_BYTES = 2**16
_UNSTATED_LIFETIME = 300
_EARLY_SECONDS = 60
# After a failure or a 401, this keeps an agent from flooding the token endpoint.
_PAUSE_SECONDS = 10
_ERROR_CODE = re.compile(r"(invalid|unauthorized|unsupported|access|temporarily)_[a-z_]{1,24}")


class _Failure(Exception):
    """The message says why no token was issued, and holds no secret."""


class _Issued(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{1,8000}\Z")]
    expires_in: float | None = None
    refresh_token: str | None = None


class _Refusal(msgspec.Struct):
    error: str


@dataclass
class _Grant:
    token: str = field(default="", repr=False)
    mask: Mask = field(default_factory=lambda: Mask(()))
    asked: float = 0.0
    renew_at: float = 0.0
    expires: float = 0.0
    failure: str = "its token expired at once"


class Logins:
    """The credentials that each call to a service carries."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._grants: dict[str, _Grant] = collections.defaultdict(_Grant)
        # Services that share a refresh token take turns, because a use may replace it.
        self._locks: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._refresh_tokens: dict[str, str] = {}

    async def of(self, agent: Agent, name: str) -> tuple[dict[str, str], Mask]:
        """Return the headers to add, and the mask for one reply. Raises Denied."""
        service, secret = agent.config.services[name], agent.credentials[name]
        headers = service.plain_headers | secret
        if service.oauth is None:
            return headers, Mask(secret.values())
        grant = self._grant(agent, name)
        if monotonic() >= grant.renew_at:
            # A caller that hangs up must not lose a refresh token that is on its way.
            await asyncio.shield(self._renew(grant, service.oauth, agent, name))
        if monotonic() >= grant.expires:
            message = f"{name} got no access token: {grant.failure}; check its `oauth` in the spec"
            raise Denied("unreachable", message)
        return headers | {"Authorization": f"Bearer {grant.token}"}, grant.mask.fresh()

    def refused(self, agent: Agent, name: str) -> None:
        """The service answered 401, so its token may have been revoked."""
        if agent.config.services[name].oauth:
            grant = self._grant(agent, name)
            grant.renew_at = min(grant.renew_at, grant.asked + _PAUSE_SECONDS)

    def _grant(self, agent: Agent, name: str) -> _Grant:
        login = (agent.config.services[name].oauth, agent.oauth[name], agent.credentials[name])
        return self._grants[fingerprint(login)]

    async def _renew(self, grant: _Grant, config: OAuthConfig, agent: Agent, name: str) -> None:
        secrets = dict(agent.oauth[name])
        chain = fingerprint((config.token_url, config.client_id, secrets.get("refresh_token")))
        async with self._locks[chain]:
            if monotonic() < grant.renew_at:
                return
            grant.asked = monotonic()
            try:
                if config.refresh_token:
                    secrets["refresh_token"] = self._recall(chain) or secrets["refresh_token"]
                issued = await _request(config, secrets)
            except (_Failure, OSError) as error:
                grant.failure, grant.renew_at = describe(error), monotonic() + _PAUSE_SECONDS
                log.error("%s/%s got no access token: %s", agent.config.tenant, name, grant.failure)
                return
            if config.refresh_token and issued.refresh_token:
                secrets["refresh_token"] = issued.refresh_token
                await self._keep(chain, issued.refresh_token)
            hidden = [issued.access_token, grant.token, *secrets.values()]
            hidden += agent.credentials[name].values()
            grant.mask = await asyncio.to_thread(Mask, hidden, cached=False)
            lifetime = issued.expires_in or _UNSTATED_LIFETIME
            grant.token, grant.expires = issued.access_token, grant.asked + lifetime
            grant.renew_at = grant.expires - min(_EARLY_SECONDS, lifetime / 2)

    def _recall(self, chain: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._refresh_tokens.get(chain) or (self._directory / chain).read_text()
        return None

    async def _keep(self, chain: str, refresh_token: str) -> None:
        self._refresh_tokens[chain] = refresh_token
        try:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            await asyncio.to_thread(files.replace, self._directory / chain, refresh_token.encode())
        except OSError as error:
            log.error("a new refresh token will be lost at the next restart: %s", describe(error))


async def _request(config: OAuthConfig, secrets: Mapping[str, str]) -> _Issued:
    kind = "refresh_token" if config.refresh_token else "client_credentials"
    form = {**config.parameters, "grant_type": kind, "client_id": config.client_id, **secrets}
    url, headers = config.token_url, {"Accept": "application/json"}
    if config.client_secret and config.client_auth == "basic":
        login = ":".join(quote_plus(form.pop(key)) for key in ("client_id", "client_secret"))
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    try:
        async with aiohttp.request(
            "POST", url, data=form, headers=headers, timeout=_TIMEOUT, allow_redirects=False
        ) as response:
            content = b""
            async for piece in response.content.iter_any():
                if len(content := content + piece) > _MAX_REPLY_BYTES:
                    raise _Failure("the token endpoint's reply is too long")
    except aiohttp.ClientConnectorCertificateError:
        raise _Failure(f"the token endpoint: {UNTRUSTED}") from None
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise _Failure(f"the token endpoint is out of reach ({type(error).__name__})") from None
    with contextlib.suppress(ValueError, RecursionError):
        if response.ok:
            # Some servers send `expires_in` as a string.
            return msgspec.json.decode(content, type=_Issued, strict=False)
    raise _Failure(f"the token endpoint answered {response.status} ({_error_code(content)})")


def _error_code(content: bytes) -> str:
    """Only a standard code is passed on, since a server's own words may repeat a secret."""
    with contextlib.suppress(ValueError, RecursionError):
        if _ERROR_CODE.fullmatch(code := msgspec.json.decode(content, type=_Refusal).error):
            return code
    return "no usable `access_token`"
