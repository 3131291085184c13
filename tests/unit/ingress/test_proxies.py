"""The ingress behind Debian's nginx."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from urllib.parse import quote

import pytest
from aiohttp import web
from yarl import URL

from tests.support.command import CHECKOUT
from tests.support.ingress import WEB, until, with_site
from tests.support.ports import free_port

MANUAL = "".join(page.read_text() for page in (CHECKOUT / "docs").rglob("*.md"))
USERS = "/v1/agents/demo/notes"
HOSTILE = "x/../u-bob"
PLAIN = "location / { proxy_pass https://host-1:8443; }"
NORMALISING = "location / { proxy_pass https://host-1:8443/; }"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.asynccontextmanager
async def nginx(site, location):
    """Gives a function that fetches a path through it."""
    port, folder = free_port(), site.directory
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    location = location.replace("host-1:8443", f"127.0.0.1:{site.port}")
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )

    async def fetch(path):
        url = URL(f"http://127.0.0.1:{port}{path}", encoded=True)
        async with site.session.get(url, headers={"Authorization": f"Bearer {WEB}"}) as reply:
            assert reply.status == 200
            return await reply.text()

    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "nginx is missing; run `make test-tools`"
    with subprocess.Popen([program, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            await until(lambda: process.poll() is not None or is_listening(port))
            yield fetch
        finally:
            process.terminate()


def keys(site):
    return [key for _, _, key, _ in site.routed]


@with_site
async def test_an_agent_cannot_send_its_caller_to_another_user(site):
    async def agent(request):
        if request.path == "/private":
            return web.Response(text="Bob's")
        return web.Response(text="Ann's", headers={"X-Accel-Redirect": f"{USERS}/bob/-/private"})

    site.agent = agent
    async with nginx(site, PLAIN) as fetch:
        assert await fetch(f"{USERS}/ann/-/") == "Ann's"
    assert keys(site) == ["ann"]


@with_site
async def test_no_header_that_commands_a_proxy_is_passed_on(site):
    commands = ["X-Accel-Expires", "x_accel_redirect", "X-Sendfile", "X-LIGHTTPD-send-file"]
    commands += ["X-Reproxy-URL", "Fly-Replay", "Surrogate-Control", "CDN-Cache-Control"]
    kept = {"X-Accel-Buffering": "no", "X-Request-Id": "7"}

    async def agent(_):
        return web.Response(headers=dict.fromkeys(commands, "/x") | kept)

    site.agent = agent
    async with site.request() as reply:
        assert [name for name in commands if name in reply.headers] == []
        assert {name: reply.headers[name] for name in kept} == kept


@with_site
async def test_the_documented_proxy_keeps_every_key_and_path(site):
    (location,) = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
    location = location.replace("proxy_ssl_verify on", "proxy_ssl_verify off")
    async with nginx(site, re.sub(r"proxy_ssl_trusted.*", "", location)) as fetch:
        await fetch(f"{USERS}/{quote(f'u-{HOSTILE}', safe='')}/-/")
        assert "/../../u-bob/-/" in await fetch(f"{USERS}/u-ann/-/../../u-bob/-/")
    assert keys(site) == [f"u-{HOSTILE}", "u-ann"]


@pytest.mark.parametrize("name", [HOSTILE, "..", "a//b", "a;b?c#d"])
@with_site
async def test_a_key_in_hex_survives_a_proxy_that_normalises(site, name):
    async with nginx(site, NORMALISING) as fetch:
        await fetch(f"{USERS}/{name.encode().hex()}/-/")
    assert keys(site) == [name.encode().hex()]
