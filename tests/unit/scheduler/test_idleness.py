"""Which disk and network work keeps an agent awake, and for how long."""

import asyncio
import contextlib
import os
import ssl
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.policy import idle
from fleetspec.scheduler.lifecycle import activity
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.network import tls
from fleetspec.scheduler.network.traffic import Flow, Traffic
from tests.support import certificates

GRACE = idle.CONNECTION_GRACE_SECONDS
REQUEST = b"GET /v1/jobs/1 HTTP/1.1\r\nHost: api.lab.test\r\nAccept: application/json\r\n\r\n"


@pytest.mark.parametrize(
    ("io", "now", "busy_until"),
    [
        (idle.Io(), 60, 0),
        (idle.Io(written_at=35), 60, 35),
        (idle.Io(written_at=5000), 5001, 5000),
        (idle.Io(transferred_at=5000, touched_at=5000), 5001, 5000),
        (idle.Io(touched_at=50), 60, 50),
        (idle.Io(touched_at=5000), 5001, GRACE),
        (idle.Io(awaits_reply=True), 600, 600),
        (idle.Io(awaits_reply=True), 5000, GRACE),
        (idle.Io(transferred_at=4000, awaits_reply=True), 5000, 4000 + GRACE),
        (idle.Io(waits_with_connection=True), 600, 600),
        (idle.Io(waits_with_connection=True), 5000, GRACE),
    ],
)
def test_writes_and_transfers_always_count_and_weaker_signs_for_a_while(io, now, busy_until):
    assert idle.last_busy(io, 0, now) == busy_until


@pytest.mark.parametrize(("at", "now", "mid_job"), [(0.5, 5, False), (3, 8, True), (3, 60, False)])
def test_only_a_recent_transfer_outside_a_request_is_a_step_of_a_job(at, now, mid_job):
    assert idle.is_mid_job(idle.Io(transferred_at=at), 0, now) == mid_job


def say(flow, data, now=0.0, *, guest):
    flow.passed(memoryview(data), now, from_guest=guest)


def test_a_connection_awaits_its_reply_until_the_server_answers_or_closes():
    flow = Flow(Traffic(), 80, 0)
    seen = []
    for data, guest in [(REQUEST, 1), (b"HTTP/1.1 200", 0), (REQUEST, 1), (b"", 1), (b"", 0)]:
        say(flow, data, guest=bool(guest))
        seen.append(flow.awaits_reply)
    assert seen == [True, False, True, True, False]


def test_a_pool_that_only_pings_is_idle_after_the_grace():
    traffic = Traffic()
    flows = [Flow(traffic, 6379, 0) for _ in range(50)]
    for now in range(0, 3600, 10):
        for flow in flows:
            say(flow, b"*1\r\n$4\r\nPING\r\n", now, guest=True)
            say(flow, b"+PONG\r\n", now, guest=False)
    io = idle.Io(transferred_at=traffic.transferred_at, touched_at=traffic.touched_at)
    assert idle.last_busy(io, 0, 3600) == GRACE
    say(flows[0], bytes(300), 3600, guest=False)
    assert traffic.transferred_at == 3600


class Conversation:
    """OpenSSL's client and server, with all their bytes shown to a flow."""

    def __init__(self, directory, version, port):
        certificate, key = certificates.issue()
        (directory / "pem").write_bytes(certificate + key)
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        serving.load_cert_chain(directory / "pem")
        asking = ssl.create_default_context(cadata=certificate.decode())
        asking.maximum_version = version
        self.flow = Flow(Traffic(), port, 0)
        self._pipes = {guest: (ssl.MemoryBIO(), ssl.MemoryBIO()) for guest in (True, False)}
        self.client = asking.wrap_bio(*self._pipes[True], server_hostname="127.0.0.1")
        self.server = serving.wrap_bio(*self._pipes[False], server_side=True)
        while self.client.version() is None:
            self.deliver(guest=True)
            self.deliver(guest=False)

    def deliver(self, *, guest):
        """Passes on what one side has written, and lets the other go on with its handshake."""
        data = self._pipes[guest][1].read()
        for start in range(0, len(data), 7):
            say(self.flow, data[start : start + 7], guest=guest)
        self._pipes[not guest][0].write(data)
        with contextlib.suppress(ssl.SSLWantReadError):
            (self.server if guest else self.client).do_handshake()
        return data


@pytest.mark.parametrize("port", [443, 8443])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_session_tickets_are_not_taken_for_the_reply(tmp_path, version, port):
    talk = Conversation(tmp_path, version, port)
    assert not talk.flow.awaits_reply
    for turn in range(2):
        talk.client.write(REQUEST)
        talk.deliver(guest=True)
        tickets = talk.deliver(guest=False)
        assert bool(tickets) == (version == ssl.TLSVersion.TLSv1_3 and turn == 0)
        assert talk.flow.awaits_reply
        talk.server.write(bytes(100))
        talk.deliver(guest=False)
        assert not talk.flow.awaits_reply


def test_control_frames_of_https_are_neither_requests_nor_replies(tmp_path):
    talk, window_update = Conversation(tmp_path, ssl.TLSVersion.TLSv1_3, 443), bytes(13)
    seen = []
    for data, guest in [(REQUEST, 1), (window_update, 0), (bytes(100), 0), (window_update, 1)]:
        (talk.client if guest else talk.server).write(data)
        talk.deliver(guest=bool(guest))
        seen.append(talk.flow.awaits_reply)
    assert seen == [True, True, False, False]


@given(st.lists(st.integers(0, 40)), st.integers(1, 60))
def test_records_are_found_however_the_stream_is_cut(lengths, size):
    stream = memoryview(b"".join(b"\x17\3\3" + n.to_bytes(2) + bytes(n) for n in lengths))
    records = tls.Records()
    found = [r for at in range(0, len(stream), size) for r in records.feed(stream[at : at + size])]
    assert found == [(tls.APPLICATION_DATA, length) for length in lengths]


@pytest.fixture
def agent(tmp_path):
    """An agent that last worked and wrote a hundred seconds ago."""

    async def callers():
        return Callers(None)

    disk, flows = tmp_path / "disk", []
    disk.touch()
    os.utime(disk, (time.time() - 100,) * 2)
    instance = SimpleNamespace(row=SimpleNamespace(disk="disk"), disk=disk, awaited=set())
    egress = SimpleNamespace(traffic=Traffic(), flows=lambda: flows)
    last_busy = time.monotonic() - 100
    return instance, SimpleNamespace(
        egress=egress, callers=asyncio.run(callers()), last_busy=last_busy
    )


def test_a_write_to_the_disk_is_work_unless_it_is_dated_in_the_future(agent):
    instance, _ = agent
    assert activity.idle_seconds(*agent) > 99 and not activity._did_io(*agent, within=90)
    instance.disk.write_bytes(b"x")
    assert activity.idle_seconds(*agent) < 90 and activity._did_io(*agent, within=90)
    os.utime(instance.disk, (time.time() + 3600,) * 2)
    assert activity.idle_seconds(*agent) > 99


def test_a_wait_is_busy_only_with_an_open_connection_that_its_request_used(agent):
    instance, run = agent
    pooled = Flow(Traffic(), 5432, 0)
    run.egress.flows().append(pooled)
    say(pooled, b"ready", time.monotonic() - 200, guest=False)
    run.callers.begin_request()
    instance.awaited.add("a model call")
    assert activity.idle_seconds(*agent) < 99
    run.callers.began_at -= 100
    assert activity.idle_seconds(*agent) > 99
    say(pooled, b"BEGIN", time.monotonic(), guest=True)
    say(pooled, b"ok", time.monotonic(), guest=False)
    run.callers.begin_request()
    assert activity.idle_seconds(*agent) == 0
    instance.awaited.clear()
    assert activity.idle_seconds(*agent) > 99


def test_pressure_does_not_freeze_a_job_between_two_of_its_calls(agent):
    _, run = agent
    run.egress.traffic.transferred_at = time.monotonic() - 5
    assert activity.idle_seconds_under_pressure(*agent) == 0
    run.callers.begin_request()
    run.callers.end_request()
    run.callers.began_at -= 10
    assert activity.idle_seconds_under_pressure(*agent) >= 5
