"""An MCP server with one tool, whose schema a test can change."""

import contextlib

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from tests.support.stores import serving


def _by_name(name: str) -> str:
    return name


def _by_number(number: int) -> str:
    return str(number)


class Crm:
    def __init__(self):
        self.url = None
        self.server = MCPServer("crm", log_level="CRITICAL")
        self.server.add_tool(_by_name, name="search")

    def change_schema(self):
        self.server.remove_tool("search")
        self.server.add_tool(_by_number, name="search")

    @contextlib.contextmanager
    def running(self):
        any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        with serving(self.server.streamable_http_app(transport_security=any_host)) as self.url:
            yield self
