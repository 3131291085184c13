"""Lists an MCP server's tools over streamable HTTP. The daemon does this itself at every wake."""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
import msgspec

from fleetspec import __version__
from fleetspec.contract.record import Record
from fleetspec.scheduler.stores import comparing
from fleetspec.scheduler.stores.records import Difference, StoreError
from fleetspec.scheduler.system.errors import UNTRUSTED, describe, harmless

MAX_BYTES = 8 << 20
MAX_PAGES = 100

_STATELESS = "2026-07-28"
_WITH_SESSIONS = "2025-11-25"
_CLIENT = {"name": "fleetspec", "version": __version__}
_META = {
    "io.modelcontextprotocol/protocolVersion": _STATELESS,
    "io.modelcontextprotocol/clientInfo": _CLIENT,
    "io.modelcontextprotocol/clientCapabilities": {},
}


class Tool(Record, frozen=True, kw_only=True, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None


class Tools(Record, frozen=True, kw_only=True):
    """The tools that a server lists. This record is stored as JSON."""

    tools: tuple[Tool, ...]

    @property
    def digests(self) -> dict[str, str]:
        """Maps each tool's name to a digest of its schemas, which omits the tool's description."""
        return {tool.name: _digest([tool.input_schema, tool.output_schema]) for tool in self.tools}

    @property
    def fingerprint(self) -> str:
        return _digest(self.digests)


class _Page(Record, frozen=True, kw_only=True, rename="camel"):
    tools: list[Tool]
    next_cursor: str | None = None


class _BadResponse(Exception):
    """The server's response is unusable."""


class _Rejected(_BadResponse):
    """The server rejected a request, possibly because it speaks another protocol version."""


class _TransientFailure(_BadResponse):
    """The server failed in a way that a retry may fix."""


async def list_tools(
    name: str, url: str, headers: Mapping[str, str], bearer: str | None = None, seconds: float = 10
) -> Tools:
    """Lists the tools of the store `name`. It follows no redirect, which could leak the headers."""
    headers = {**headers, "Accept": "application/json, text/event-stream"}
    if bearer:
        headers["Authorization"] = f"Bearer {bearer}"
    try:
        async with asyncio.timeout(seconds), aiohttp.ClientSession(headers=headers) as http:
            return await _Exchange(http, url).tools()
    except TimeoutError:
        problem, transient = f"did not answer in {seconds:g} s", True
    except aiohttp.ClientConnectorCertificateError:
        raise StoreError("unavailable", name, f"the MCP server: {UNTRUSTED}") from None
    except aiohttp.ClientConnectorError as error:
        problem, transient = f"is out of reach: {describe(error.os_error)}", True
    except aiohttp.ClientError as error:  # Its message may contain the URL.
        problem, transient = f"dropped the connection ({type(error).__name__})", True
    except (msgspec.MsgspecError, RecursionError) as error:
        problem, transient = f"does not answer in MCP: {error}", False
    except ValueError:
        problem, transient = "has a malformed URL or header", False
    except _BadResponse as error:
        problem, transient = str(error), isinstance(error, _TransientFailure)
    for secret in filter(None, (bearer, url, *headers.values())):
        problem = problem.replace(secret, "***") if len(secret) > 3 else problem
    message = f"the MCP server {harmless(problem, 300)}; check the service"
    raise StoreError("unavailable" if transient else "failed", name, message)


def diff(before: Tools, after: Tools, limit: int = 50) -> Difference:
    return comparing.compare(lambda: _entries(before), lambda: _entries(after), 0, limit)


class _Exchange:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url
        self._headers = {"MCP-Protocol-Version": _STATELESS, "Mcp-Method": "tools/list"}
        self._bytes_left = MAX_BYTES
        self._id = 0

    async def tools(self) -> Tools:
        with contextlib.suppress(_Rejected):
            return await self._pages({"_meta": _META})
        self._headers = {}
        hello = {"protocolVersion": _WITH_SESSIONS, "capabilities": {}, "clientInfo": _CLIENT}
        agreed = await self._ask("initialize", hello)
        self._headers["MCP-Protocol-Version"] = str(agreed.get("protocolVersion", _WITH_SESSIONS))
        async with self._send("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"}):
            pass
        tools = await self._pages({})
        if "Mcp-Session-Id" in self._headers:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._send("DELETE", None):
                    pass
        return tools

    async def _pages(self, params: dict[str, Any]) -> Tools:
        tools: dict[str, Tool] = {}
        for _ in range(MAX_PAGES):
            page = msgspec.convert(await self._ask("tools/list", params), _Page)
            for tool in page.tools:
                if tools.setdefault(tool.name, tool) != tool:
                    raise _BadResponse(f"lists two tools named {tool.name}")
            if not page.next_cursor:
                return Tools(tools=tuple(tools[name] for name in sorted(tools)))
            params = params | {"cursor": page.next_cursor}
        raise _BadResponse(f"lists more than {MAX_PAGES} pages of tools")

    def _send(
        self, method: str, body: object
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._http.request(
            method, self._url, json=body, headers=self._headers, allow_redirects=False
        )

    async def _ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        self._id += 1
        request = {"jsonrpc": "2.0", "id": self._id, "method": method, "params": params}
        async with self._send("POST", request) as response:
            if response.status != 200:
                busy = response.status == 429 or response.status >= 500
                raise (_TransientFailure if busy else _Rejected)(f"answered HTTP {response.status}")
            if method == "initialize" and (session := response.headers.get("Mcp-Session-Id")):
                self._headers["Mcp-Session-Id"] = session
            if response.content_type == "text/event-stream":
                answer = await self._event(response)
            else:
                body = bytearray()
                while chunk := await self._chunk(response):
                    body += chunk
                answer = msgspec.json.decode(body, type=dict[str, Any])
        if "result" not in answer:
            raise _Rejected(f"refused {method}: {answer.get('error')}")
        return msgspec.convert(answer["result"], dict[str, Any])

    async def _chunk(self, response: aiohttp.ClientResponse) -> bytes:
        chunk = await response.content.readany()
        self._bytes_left -= len(chunk)
        if self._bytes_left < 0:
            raise _BadResponse(f"sent more than {MAX_BYTES >> 20} MiB")
        return chunk

    async def _event(self, response: aiohttp.ClientResponse) -> dict[str, Any]:
        """Reads the response from an event stream, which may carry other messages and stay open."""
        pending, data = bytearray(), []
        while chunk := await self._chunk(response):
            pending += chunk
            if b"\n" not in chunk:
                continue
            *lines, pending = pending.replace(b"\r\n", b"\n").split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    data.append(line[5:])
                elif not line:
                    text, data = b"\n".join(data).strip(), []
                    message = msgspec.json.decode(text or b"{}", type=dict[str, Any])
                    if message.get("id") == self._id and "method" not in message:
                        return message
        raise _TransientFailure("ended its stream without an answer")


def _canonical(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _digest(value: object) -> str:
    return hashlib.sha256(_canonical(value)).hexdigest()


def _entries(registry: Tools) -> Iterator[comparing.Entry]:
    for tool in registry.tools:
        show = functools.partial(_show, tool)
        yield comparing.Entry("tools", "tool", tool.name.encode(), _canonical(tool), show)


def _show(tool: Tool) -> tuple[str, dict[str, str]]:
    schemas = {"input": tool.input_schema, "output": tool.output_schema}
    fields = {name: _canonical(schema).decode() for name, schema in schemas.items() if schema}
    return tool.name, {"description": tool.description or ""} | fields
