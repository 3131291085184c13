"""Sends a call to its service once, with credentials that are masked in the reply."""

import contextlib
import functools
import logging
import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from fleetspec.contract.actions import Intent
from fleetspec.contract.risk import DOOR, ServiceConfig
from fleetspec.contract.wire import Head
from fleetspec.policy import tokens
from fleetspec.policy.intents import HOP_BY_HOP
from fleetspec.scheduler.actions import payloads
from fleetspec.scheduler.actions.errand import Denied, Interrupted, Reply
from fleetspec.scheduler.gateway import links, mcp, streams
from fleetspec.scheduler.gateway.call import Call
from fleetspec.scheduler.gateway.logins import Logins
from fleetspec.scheduler.gateway.masking import Mask
from fleetspec.scheduler.lifecycle import usage
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import UNTRUSTED, OperationError, describe

log = logging.getLogger(__name__)

MAX_REPLY_BYTES = 256 * 2**20
SILENT_SECONDS = 900

_DAY = 86400
# A session's cookie is as good as the credential.
_NOT_PASSED_ON = HOP_BY_HOP | {"content-encoding", "set-cookie"}
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)
_ONLY_COMMENTS = re.compile(rb"(:[^\n]*\n|\r?\n)*")


class Upstream:
    def __init__(self, manager: InstanceManager) -> None:
        self._manager = manager
        self._sessions = mcp.Sessions()
        self._logins = Logins(manager.storage.refresh_tokens)
        self._clients: dict[bool, aiohttp.ClientSession] = {}

    async def send(self, call: Call, intent: Intent, key: str, *, withhold: bool) -> Reply | None:
        """This implements `pipeline.Send`."""
        row, name = call.instance.row, intent.service or ""
        agent = self._manager.registry.declared(row)
        if agent is None or (service := agent.config.services.get(name)) is None:
            raise Denied("no_such_service", f"this agent no longer has the service {name}")
        if service.kind == "mcp":
            await call.cancellations.withdraw_named(call, intent)
        meter = self._meter(call.instance, intent) if service.kind == "model" else None
        credentials, mask = await self._logins.of(agent, name)
        exchange = functools.partial(self._exchange, call, service, credentials, mask, key)
        succeeded = True

        def resume(last_event: str) -> mcp.Exchange:
            return exchange(mcp.resumption(intent, last_event))

        try:
            async with exchange(intent) as response:
                succeeded = response.ok
                if response.status == 401:
                    self._logins.refused(agent, name)
                # An agent must never be left with half of an action's short reply.
                withhold |= key != call.attempt.id and _is_short(response)
                call.begin(_head(response, intent, service, mask), withhold=withhold)
                is_stream = response.ok and response.content_type == streams.CONTENT_TYPE
                if is_stream and service.kind == "mcp" and mcp.awaits_result(intent):
                    events = streams.until_result(response, resume, MAX_REPLY_BYTES, SILENT_SECONDS)
                    await _pass_on_events(events, call, mask, key, withhold=withhold)
                else:
                    await _pass_on(response, call, mask, meter)
        except _NOT_SENT as error:
            succeeded = False
            raise Denied("unreachable", f"{name} is out of reach: {_cause(error)}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Interrupted(f"{name} broke off: {_cause(error)}") from None
        finally:
            if meter and (used := meter.used(succeeded=succeeded)).total:
                model = tokens.model_of(intent.path or "", intent.body)
                self._manager.metering.used_model(call.instance.row, model, used)
                try:
                    await self._manager.ledger.spend(row.tenant, used.total)
                except OperationError as error:
                    log.error("%s", error)
        return call.whole(payloads.MAX_REPLY_BYTES)

    def _meter(self, instance: Instance, intent: Intent) -> tokens.Meter:
        tenant, until_midnight = instance.row.tenant, int(_DAY - time.time() % _DAY) + 1
        limit = self._manager.registry.tenant(tenant).budget.model_tokens_per_day
        if limit is not None and self._manager.ledger.tokens_today(tenant) >= limit:
            message = f"{tenant} has used this host's share of its `budget.model_tokens_per_day`"
            raise Denied("limited", message, retry_after=until_midnight)
        limit = usage.user_budget(instance).model_tokens_per_day
        if limit is not None and self._manager.metering.today(instance.row, "tokens") >= limit:
            message = "this user has used its `budget.model_tokens_per_day`"
            raise Denied("limited", message, retry_after=until_midnight)
        estimates = not tokens.only_counts(intent.path or "")
        return tokens.Meter(tokens.prompt_bytes(intent.body), estimates=estimates)

    def _exchange(
        self,
        call: Call,
        service: ServiceConfig,
        credentials: Mapping[str, str],
        mask: Mask,
        key: str,
        intent: Intent,
    ) -> mcp.Exchange:
        base = str(URL(service.url))
        url = base if service.kind == "mcp" or not intent.path else base.rstrip("/") + intent.path
        address = URL(f"{url}?{intent.query}" if intent.query else url, encoded=True)
        client = self._client(reuse=key == call.attempt.id)

        def request(method: str, headers: Iterable[tuple[str, str]], body: bytes) -> mcp.Exchange:
            sent = CIMultiDict(headers)
            sent.update({**credentials, "Accept-Encoding": "identity"})
            send = functools.partial(
                client.request, method, headers=sent, data=body or None, allow_redirects=False
            )
            if service.kind != "mcp":
                return send(address)
            return mcp.redirected(intent.service or "", address, send, mask.text)

        headers = (*intent.headers, (service.idempotency_header, key))
        if service.kind == "mcp":
            return self._sessions.exchange(call.instance.row.id, intent, headers, request)
        return request(intent.method or "GET", headers, intent.body)

    def _client(self, *, reuse: bool) -> aiohttp.ClientSession:
        """An action gets a new connection: on an old one, a close would leave its fate unknown."""
        if reuse not in self._clients:
            client = self._clients[reuse] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=not reuse),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=SILENT_SECONDS),
            )
            # aiohttp would send a PUT or DELETE again if the service hung up on it.
            client._retry_connection = reuse
        return self._clients[reuse]


def _is_short(response: aiohttp.ClientResponse) -> bool:
    length = response.content_length
    is_whole = length is not None and length <= payloads.MAX_REPLY_BYTES
    return is_whole or response.content_type == "application/json"


def _head(
    response: aiohttp.ClientResponse, intent: Intent, service: ServiceConfig, mask: Mask
) -> Head:
    dropped = _NOT_PASSED_ON - ({"content-length"} if intent.method == "HEAD" else set())
    if any(name == mcp.SESSION for name, _ in intent.headers):
        dropped |= {mcp.SESSION}  # The agent keeps the session id that it has.
    headers, requested, door = [], str(response.url), f"{DOOR}/{intent.service}"
    for name, given in response.headers.items():
        value = links.rewritten(name, given, requested=requested, service=service.url, door=door)
        if not (name.lower() in dropped or name.lower().startswith("fleetspec-")):
            headers.append((mask.text(name), mask.text(value)))
    return Head(status=response.status, headers=tuple(headers))


async def _pass_on(
    response: aiohttp.ClientResponse, call: Call, mask: Mask, meter: tokens.Meter | None
) -> None:
    is_stream = response.content_type == streams.CONTENT_TYPE
    is_media = response.content_type.startswith(("audio/", "image/", "video/"))
    if meter:
        meter.read_headers(response.headers.items())
    async for piece in response.content.iter_any():
        if meter:
            meter.feed(piece, is_media=is_media)
        # A stream's keep-alives are no reason to wake an agent.
        call.write(mask.feed(piece), news=not (is_stream and _ONLY_COMMENTS.fullmatch(piece)))
        if call.size > MAX_REPLY_BYTES:
            raise ValueError(f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
        if call.abandoned and is_stream and not meter and call.attempt.method == "GET":
            return  # The stream may never end.
    call.write(mask.rest())


async def _pass_on_events(
    events: AsyncGenerator[streams.Event], call: Call, mask: Mask, key: str, *, withhold: bool
) -> None:
    """Only the result is withheld, since a tool may wait for the answer to a question."""
    async with contextlib.aclosing(events):
        async for event in events:
            # With an event's id, the client could fetch a withheld result from the server.
            call.write(mask.feed(event.encoded(with_id=not withhold)), news=bool(event.message))
            if withhold and not event.is_result:
                call.release_events(news=bool(event.message))
            if call.size > MAX_REPLY_BYTES:
                raise ValueError(f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
            if call.abandoned and key == call.attempt.id:
                return  # The call is no action, so nothing records its result.
    call.write(mask.rest())


def _cause(error: Exception) -> str:
    """aiohttp's own messages may hold the request's headers."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return UNTRUSTED
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe(error.os_error)
    return type(error).__name__ if isinstance(error, aiohttp.ClientError) else describe(error)
