"""The scheduler with a real Chroma store. tests/stores/chroma has the driver and the proxy."""

import asyncio
import contextlib
import socket
from unittest import mock
from urllib.parse import urlsplit

import pytest

from fleetspec.contract import control, layout
from fleetspec.scheduler.lifecycle import handshake, network_policy, wake
from tests.native.grouped import Clerk, Site
from tests.support.group_fixtures import ONE, TWO, refused
from tests.support.stores import Chroma, ChromaFront, call_chroma
from tests.support.waiting import eventually

COLLECTIONS = f"{Chroma.DATABASES}/default_database/collections"


class ChromaSite(Site):
    def __init__(self, root, url):
        self.url = url
        unused = mock.Mock(url="http://127.0.0.1:1/")
        super().__init__(root, unused, unused, unused, ["alpha"])

    def apply(self):
        if not self.schedulers:
            self.secrets["CHROMA"] = self.url
            self.group |= dict.fromkeys(("memory", "prompts", "tools"), "none")
            self.group["vector_index"] = {"type": "chroma", "url": {"env": "CHROMA"}}
        super().apply()


def stand_in_vm(host, instance):
    """It has been given its egress. Call this in the scheduler's loop."""
    vm = mock.Mock()
    vm.process.ended = asyncio.Future()
    network_policy._allow(host, instance, vm)
    return vm


def reached(url, vm):
    """Where the VM's egress takes a connection to this URL."""
    port = urlsplit(url).port
    return url.replace(f"{layout.HOST_ADDRESS}:{port}", f"127.0.0.1:{vm.egress.relayed[port]}")


def facts_at(url, *added):
    index = {"name": "facts", "get_or_create": True, "configuration": {"hnsw": {"space": "cosine"}}}
    status, collection = call_chroma(url, "POST", COLLECTIONS, index)
    if status != 200:
        return status
    path = f"{COLLECTIONS}/{collection['id']}"
    for fact in added:
        call_chroma(url, "POST", f"{path}/add", {"ids": [fact], "embeddings": [[0.1, 0.7]]})
    return sorted(call_chroma(url, "POST", f"{path}/get", {})[1]["ids"])


class Librarian(Clerk):
    def __init__(self, site, name):
        self.site, self.name, self.host = site, name, "alpha"
        self.given = self.scheduler.start(name)
        self.id = self.call(control.INSTANCE).id

    @contextlib.contextmanager
    def running(self):
        async def start(host, instance):
            return stand_in_vm(host, instance)

        async def end():
            vm.process.ended.set_result(None)

        vm = self.scheduler.on(self.name, start)
        try:
            yield vm
        finally:
            self.scheduler.do(end())
            ports = vm.egress.relayed.values()
            eventually(lambda: not any(map(listens, ports)))

    def facts(self, *added, url=None):
        with self.running() as vm:
            return facts_at(reached(url or self.given["VECTOR_INDEX_URL"], vm), *added)

    def write(self, fact):
        assert fact in self.facts(fact)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def chroma():
    with Chroma() as server:
        yield server


@pytest.fixture
def site(tmp_path, chroma):
    with ChromaFront(chroma) as front, contextlib.closing(ChromaSite(tmp_path, front.url)) as site:
        yield site


@pytest.fixture
def agent(site):
    return Librarian(site, ONE).with_a_past()


def test_a_guest_is_given_its_proxy_and_no_way_to_the_server(site, agent):
    assert agent.given["VECTOR_INDEX_DATABASE"] == f"vectors_{agent.id}"
    assert not any(f":{urlsplit(site.url).port}" in value for value in agent.given.values())
    assert agent.scheduler.host.release.host.artifacts.stores == ""
    with agent.running() as vm:
        assert (vm.egress.allow.call_args.args[1], list(vm.egress.relayed)) == ((), [8000])
    neighbour = Librarian(site, TWO)
    assert neighbour.facts() == []
    assert neighbour.facts(url=agent.given["VECTOR_INDEX_URL"]) == 401


def test_a_reload_keeps_a_proxy_until_its_store_is_removed(site, agent):
    async def follow(host, instance):
        network_policy._allow(host, instance, vm)
        return vm.egress.relayed

    with agent.running() as vm:
        before = dict(vm.egress.relayed)
        site.secrets["CHROMA"] = site.url.replace("operator:", ":")
        site.apply()
        assert agent.scheduler.on(ONE, follow) == before
        assert facts_at(reached(agent.given["VECTOR_INDEX_URL"], vm)) == ["a", "b"]
        site.group["vector_index"] = "none"
        site.apply()
        assert agent.scheduler.on(ONE, follow) == {}
        eventually(lambda: not listens(before[8000]))


def test_a_host_that_is_lost_opens_no_proxy(agent, monkeypatch):
    monkeypatch.setattr(agent.scheduler.host.registry, "standing", "lost")
    with agent.running() as vm:
        assert vm.egress.relayed == {}


@pytest.mark.parametrize("step", [None, "stores.switched"])
def test_a_restore_rolls_back_and_revokes_the_password(agent, step):
    agent.call(control.CHECKPOINT, snapshot="now")
    diff = agent.call(control.DIFF, old="then", new="now", layers=("vector_index",))
    assert diff.layers[0].changes == ("+ record facts b: vector=[0.1, 0.7]",)
    if step:
        agent.killed(step, control.RESTORE, snapshot="then")
    else:
        agent.call(control.RESTORE, snapshot="then")
    assert agent.facts() == 401
    agent.wake()
    assert agent.facts() == ["a"]


def test_a_drill_has_its_own_copy_and_an_erasure_names_what_is_left(chroma, site, monkeypatch):
    before = chroma.contents()
    agent, seen = Librarian(site, ONE).with_a_past(), []

    async def cold_start(host, drill, reason):
        vm = stand_in_vm(host, drill)
        own = handshake.secrets(host, drill)["FLEETSPEC_VECTOR_INDEX_URL"].decode()
        for url in (own, agent.given["VECTOR_INDEX_URL"]):
            seen.append(await asyncio.to_thread(facts_at, reached(url, vm), "drilled"))

    monkeypatch.setattr(wake, "cold_start", cold_start)
    assert agent.call(control.DRILL, snapshot="then").coherent
    assert (seen, agent.facts()) == ([["a", "drilled"], 401], ["a", "b"])
    agent.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    assert "the index files that Chroma keeps" in str(agent.call(control.ERASURE))
    assert chroma.contents() == {"fleetspec_stage_logins": []} | before


def test_a_collection_that_contradicts_the_embedding_model_holds_the_wake(site, agent):
    with agent.running() as vm:
        url = reached(agent.given["VECTOR_INDEX_URL"], vm)
        call_chroma(url, "POST", COLLECTIONS, {"name": "plain"})
    with refused("vector_index: the collection plain is indexed by l2, not cosine"):
        agent.wake()
    agent.call(control.ACCEPT)
    agent.wake()
    site.group["vector_index"]["database"] = "other_{instance}"
    site.apply()
    with refused(f"is held.* the database other_{agent.id} on server #"):
        agent.wake()
