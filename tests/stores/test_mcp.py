"""Against the MCP SDK's server. Middleware makes it an older one, or a faulty one."""

import msgspec
import pytest
from mcp.server import MCPServer
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse

from fleetspec.scheduler.stores import mcp
from tests.stores.harness import refused
from tests.support.stores import serving

TOKEN = "bearer-s3cret"


def search(text: str) -> str:
    """Find customers."""


def search_more(text: str, limit: int = 5) -> str:
    """Find customers."""


def crm():
    server = MCPServer("crm", log_level="CRITICAL")
    server.add_tool(search)
    return server


def guarded(app, seen, stateless=True):
    async def guard(scope, receive, send):
        if scope["type"] == "http":
            headers = {k.decode(): v.decode() for k, v in scope["headers"]}
            seen.append((scope["method"], "mcp-session-id" in headers))
            if (headers.get("authorization"), headers.get("x-team")) != (f"Bearer {TOKEN}", "a"):
                return await PlainTextResponse("no", 401)(scope, receive, send)
            if headers.get("mcp-protocol-version", "") > "2026" and not stateless:
                return await PlainTextResponse("unsupported", 400)(scope, receive, send)
        return await app(scope, receive, send)

    return guard


@pytest.mark.parametrize(("stateless", "json"), [(True, False), (False, False), (False, True)])
def test_both_generations_list_the_same_tools_and_their_changes(run, stateless, json):
    server, seen = crm(), []
    with serving(guarded(server.streamable_http_app(json_response=json), seen, stateless)) as url:

        def listed(bearer=TOKEN):
            return run(mcp.list_tools("tools", url, {"X-Team": "a"}, bearer, seconds=60))

        before = listed()
        handshake = [("POST", False)] * 2 + [("POST", True)] * 2 + [("DELETE", True)]
        assert seen == ([("POST", False)] if stateless else handshake)
        assert before.tools[0].input_schema["required"] == ["text"]
        assert msgspec.json.decode(msgspec.json.encode(before), type=mcp.Tools) == before

        server.remove_tool("search")
        server.add_tool(search, description="Reworded.")
        assert listed().fingerprint == before.fingerprint
        assert mcp.diff(before, listed()).lines()[1].endswith("Find customers. -> Reworded.")

        server.remove_tool("search")
        server.add_tool(search_more, name="search")
        server.add_tool(search, name="find")
        after = listed()
        assert after.digests["search"] != before.digests["search"]
        changes = [(c.change, c.name) for c in mcp.diff(before, after).changes]
        assert changes == [("added", "find"), ("changed", "search")]
        with refused("failed", "tools: ", "HTTP 401"):
            listed("wrong")
    with refused("unavailable", "out of reach"):
        listed()


def test_pages_are_followed_and_bad_answers_refused(run):
    answers = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await (answers.pop(0) if len(answers) > 1 else answers[0])(scope, receive, send)

    def page(name, cursor=None):
        result = {"tools": [{"name": name, "inputSchema": {}}], "nextCursor": cursor}
        return JSONResponse({"result": result})

    with serving(app) as url:

        def listed(*responses):
            answers[:] = responses
            return run(mcp.list_tools("tools", url, {}, TOKEN, seconds=60))

        assert list(listed(page("b", "more"), page("a")).digests) == ["a", "b"]
        for code, words, response in [
            ("failed", "more than 100 pages", page("a", "again")),
            ("failed", "HTTP 307", RedirectResponse(url)),
            ("unavailable", "HTTP 503", PlainTextResponse("", 503)),
            ("failed", "not answer in MCP", PlainTextResponse("<html>")),
            ("failed", "not answer in MCP", PlainTextResponse('{"result":' + "[" * 99999)),
            ("failed", "not answer in MCP", page(7)),
            ("failed", "more than 8 MiB", PlainTextResponse(" " * (9 << 20))),
            ("failed", "bad ***", JSONResponse({"error": {"message": f"bad {TOKEN}"}})),
        ]:
            with refused(code, words):
                listed(response)
