"""Peers' questions and the deadline, with real schedulers, ingresses and MinIO, in real time."""

import http.client
import time

import pytest

from fleetspec.contract import control, transit
from fleetspec.scheduler.failover import service
from fleetspec.scheduler.system.errors import OperationError
from tests.support import specs
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)
from tests.support.live_fleet import LiveFleet
from tests.support.stores import OPERATOR_PASSWORD, Minio
from tests.support.waiting import eventually

NAME = "sales/clerk/1"
AGENT = f"/v1/agents/{NAME}/-"


class BackedUp(LiveFleet):
    def secret(self, variable):
        keys = {"ID": Minio.ACCESS_KEY, "KEY": OPERATOR_PASSWORD}
        return keys[variable].encode() if variable in keys else super().secret(variable)


@pytest.fixture
def fleet(minio, monkeypatch):  # noqa: F811
    monkeypatch.setattr(service, "RENEWALS", 300)
    web = {"tokens": {"env": "WEB"}, "scopes": ["call", "read"]}
    document = specs.document(
        {"clerk": {"count": 2}},
        ("alpha", "beta"),
        tenant={"clients": {"web": web}},
        backup=section(minio),
        failover={"after": "30s"},
    )
    with BackedUp(document) as live:
        for host in live.hosts.values():
            eventually(lambda host=host: host.manager.registry.deadline < time.monotonic() + 30)
        yield live


def ask_peer(fleet, tenant="sales", **fields):
    alpha, question = fleet.hosts["alpha"], transit.PeerQuestion(tenant=tenant, **fields)
    return alpha.loop.do(alpha.manager.hooks.ask_peer("beta", question))


def test_a_peer_promises_only_while_it_lacks_the_bucket_too(fleet, minio):  # noqa: F811
    answer = ask_peer(fleet, units=("sales/clerk/1", "sales/clerk/2"), wants_promise=True)
    assert (answer.promises, list(answer.owners.values())) == (False, ["beta"])
    minio.kill()
    eventually(lambda: ask_peer(fleet, wants_promise=True).promises)
    for host in fleet.hosts.values():
        eventually(lambda host=host: "not being renewed" in str(host.call(control.STATUS).problems))
        earlier = host.manager.registry.deadline
        eventually(lambda host=host, earlier=earlier: host.manager.registry.deadline > earlier)
    assert fleet.ok("POST", f"{AGENT}/", b"a note")["notes"] == ["a note"]


def test_only_a_peer_of_the_tenant_may_ask(fleet):
    assert fleet.ask("POST", f"{transit.PEER_PATH}?tenant=sales", {"tenant": "sales"}).status == 401
    with pytest.raises(OperationError, match="did not answer"):
        ask_peer(fleet, tenant="other")


def test_the_ingress_cuts_a_stream_at_the_deadline_even_without_its_scheduler(fleet):
    owner = fleet.owner(fleet.ok("GET", f"{AGENT}/")["id"])

    async def shorten():
        owner.scheduler.calls.failover._deadline.publish = lambda: None
        owner.manager.set_deadline(time.monotonic() + 1)

    with fleet.open("GET", f"{AGENT}/ticks", host=owner) as stream:
        assert stream.readline() == b"data: tick\n"
        owner.loop.do(shorten())
        owner.crash()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            stream.read()


def test_a_survivor_serves_a_lost_hosts_instance_by_name_and_by_id(fleet, monkeypatch):
    made = fleet.ok("POST", f"{AGENT}/", b"a note")["id"]
    lost = fleet.owner(made)
    (survivor,) = (host for host in fleet.hosts.values() if host is not lost)
    lost.call(control.SLEEP, instance=NAME)
    assert lost.call(control.BACK_UP).failure is None
    lost.crash()
    watch = survivor.scheduler.calls.failover._watch
    eventually(lambda: watch._seen[lost.name].lease)
    watch._seen[lost.name].since -= 30  # as if it had been silent for that long
    eventually(lambda: survivor.call(control.HEALTH).takeovers == {NAME: lost.name})
    assert fleet.ok("GET", f"/instances/{made}", host=survivor)["id"] == made
    reply = fleet.ask("GET", f"{AGENT}/", host=survivor)
    assert reply.body["notes"] == ["a note"]
    assert f"its host {lost.name} was lost" in reply.headers["Fleetspec-Notice"].replace("%20", " ")
