"""The Python and TypeScript clients, installed as their users would."""

import asyncio
import json
import re
import subprocess

import msgspec
import pytest

import fleetspec_client
from fleetspec.api import openapi, server
from fleetspec.contract import control
from fleetspec.relay.rejections import Rejection
from fleetspec_client import ApiError, AsyncClient, Client, MissingHostsError, protocol, records
from tests.support import applications, workspaces
from tests.support.command import CHECKOUT
from tests.support.live_fleet import token
from tests.support.shop import keys_on


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return applications.install(tmp_path_factory.mktemp("applications"))


@pytest.fixture
def lossy(fleet, monkeypatch):
    """The first reply to each change is lost after the change was made."""
    respond, seen = server._respond, set()

    def lose_first(exchange, *reply):
        key = exchange.request.headers.get("Idempotency-Key")
        if key and key not in seen:
            seen.add(key)
            raise Rejection("restarting")
        return respond(exchange, *reply)

    monkeypatch.setattr(server, "_respond", lose_first)
    monkeypatch.setattr(protocol, "pause", lambda _: 0)
    return fleet


@pytest.mark.parametrize("language", ["python", "typescript"])
def test_the_example_application_works_though_replies_are_lost(lossy, programs, language):
    env = {"URL": lossy.host.url, "TENANT": "sales", "TOKEN": token("WEB")}
    assert (
        applications.run(programs[language], keys_on(lossy, "beta")[0], env) == applications.OUTPUT
    )
    assert len(lossy.hosts["beta"].call(control.AUDIT, action="fork")) == 1


def test_the_typescript_client_works_in_a_workspace(fleet, guest, programs):
    env = {"URL": fleet.host.url, "TOKEN": token("CODER")}
    seen = json.loads(applications.run(programs["workspace"], workspaces.DEV_SERVER, env))
    assert seen == ["é\n", "d", "streamed", 8, "not_found", 45, "ended", 2, "/a?b"]


def test_the_python_client_imports_nothing_of_the_operators(programs):
    code = "import sys, fleetspec_client; print(*sys.modules)"
    loaded = subprocess.check_output([*programs["python"][:-1], "-c", code], text=True).split()
    assert not {"fleetspec", "pydantic", "pyinfra", "paramiko", "aiohttp"} & set(loaded)


def test_the_async_client_has_every_call(lossy):
    async def use(fleet):
        events = fleet.events()
        first = asyncio.ensure_future(anext(events))
        box = await fleet.create("box", size="large", lifetime=60, env={"A": "b"})
        while not first.done():
            await fleet.sleep(await fleet.wake(box))
        assert first.result().instance == box.id
        await events.aclose()
        assert (await fleet.update(box, labels={"a": "b=c"})).labels == {"a": "b=c"}
        assert [each.id async for each in fleet.instances(labels={"a": "b=c"}, limit=1)] == [box.id]
        assert (await fleet.call(box, json=1)).json()["notes"] == ["1"]
        async with fleet.stream(box.id, "/ticks") as reply:
            assert await anext(reply.aiter_lines()) == "data: tick"
        saved = await fleet.checkpoint(box)
        assert await fleet.checkpoints(box) == [saved]
        assert (await fleet.restore(box, saved)).undo
        await fleet.call(box, json=2)
        earlier = await fleet.fork(box, saved)
        assert (await fleet.call(earlier)).json()["notes"] == ["1"]
        await fleet.erase(earlier)
        assert (await fleet.delete_checkpoint(box, saved)).id == saved.id
        assert (await fleet.get(await fleet.fork(box))).forked_from == box.id
        assert (await fleet.logs(box)).cursor and await fleet.actions(box) == []
        assert (await fleet.usage(box)).wakes and (await fleet.tenant_usage()).instances == 2
        assert box.id in (await fleet.mint_token(box)).path
        await fleet.erase(box)
        with pytest.raises(ApiError, match="404 unknown"):
            await fleet.get(box)

    async def main():
        async with AsyncClient(lossy.host.url, "sales", token("WEB")) as fleet:
            await use(fleet)

    asyncio.run(main())
    assert [name for name in vars(Client) if not name.startswith("__")] == [
        name for name in vars(AsyncClient) if not name.startswith("__")
    ]


def test_a_request_that_an_agent_may_have_got_is_not_repeated(lossy):
    arrived = []

    async def hang_up(request):
        arrived.append(request.path)
        request.transport.abort()
        await asyncio.Future()

    lossy.agent = hang_up
    with Client(lossy.host.url, "sales", token("WEB")) as fleet:
        with pytest.raises(ApiError, match="502 interrupted"):
            fleet.call(("notes", ".."), "/once")
        with pytest.raises(ValueError, match=r"`\.\.`"):
            fleet.call(("notes", "ann"), "/../../bob/-/")
        assert (arrived, [each.key for each in fleet.instances(agent="notes")]) == (
            ["/once"],
            [".."],
        )
        lossy.hosts["beta"].stop_worker()
        lossy.hosts["beta"].close_ports()
        with pytest.raises(MissingHostsError, match="beta"):
            list(fleet.instances())


def test_both_clients_have_the_fields_of_the_document():
    schemas = msgspec.json.decode(openapi.document())["components"]["schemas"]
    typescript = "".join(path.read_text() for path in CHECKOUT.glob("clients/typescript/src/*.ts"))
    declared = dict(re.findall(r"interface (\w+).*?\{(.*?)\n\}", typescript, re.DOTALL))
    names = {*fleetspec_client.__all__, "Crashes"} & schemas.keys()
    assert len(names) == 18
    for name in names:
        own = declared[name] + declared["Instance"] * (name == "Restored")
        fields = set(schemas[name]["properties"])
        assert (
            set((getattr(records, name, None) or getattr(fleetspec_client, name)).__struct_fields__)
            == fields
        )
        assert set(re.findall(r"^  (\w+):", own, re.MULTILINE)) == fields
