"""Applications call real VMs over TLS, through sleeps, reloads and restarts of the scheduler."""

import asyncio
import hashlib
import json
import os
import shlex
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import aiohttp
import pytest

from fleetspec.contract import control, layout
from fleetspec.ssh.errors import RefusedError
from fleetspec_client import Client
from tests.support import certificates, prometheus
from tests.support.lab_host import SCHEDULER
from tests.support.lab_ingress import TOKENS
from tests.support.waiting import eventually

pytestmark = pytest.mark.needs("subject")


def test_each_user_has_an_agent_that_only_its_tenant_reaches(app, host, agents):
    keys = ["Ann/../-/\n@x", "ann/../-/\n@x"]
    upper, lower = (f"demo/visited/{quote(key, safe='')}" for key in keys)
    first, _ = (agents(f"demo/visited/{key}") for key in keys)
    assert app.ask(upper, "/write", "mine")["instance"] == first.name
    seen = app.ask(lower, "/a/../%2F?b=%20+", client="web-next")
    assert (seen["memory"], seen["path"]) == ([], "/a/../%2F?b=%20+")
    assert "planted-client" not in json.dumps(seen)
    assert app.ask("demo/visited/third", status=429)["error"] == "limited"
    for address, client in ((upper, "other"), ("other/keeper", "web")):
        assert app.ask(address, client=client, status=401)["error"] == "unauthorized"
    assert app.ask(upper, client="kiosk", status=403)["error"] == "forbidden"
    assert first.events("start")[-1].actor == "client:web"

    match = shlex.quote(f"FLEETSPEC_INSTANCE=demo/visited/{first.info.id}")
    entry = json.loads(host.sh(f"journalctl -o json -n 1 FLEETSPEC_ACTION=start {match}"))
    assert (entry["FLEETSPEC_TENANT"], entry["_SYSTEMD_UNIT"]) == ("demo", SCHEDULER)
    journal = host.sh(f"journalctl -o export -n 30 -u {SCHEDULER}")
    assert not any(text in journal for text in ("planted-client", "nn/../-/", "visited/third"))
    page = app.metrics()
    prometheus.promtool("check", "metrics", input=page)
    absent = prometheus.names_in(prometheus.RULES.read_text()) - prometheus.exported(page)
    assert all(name.startswith("fleetspec_backup_") for name in absent)  # this fleet has none
    assert 'fleetspec_ingress_replies_total{agent="visited",status="2xx",tenant="demo"}' in page
    assert 'action="start",agent="visited",outcome="ok",tenant="demo"}' in page
    assert 'fleetspec_tenant_usage_instances{tenant="demo"}' in page and "@x" not in page

    ca = str(host.lab.directory / "secrets/tls-cert")
    with Client(f"https://127.0.0.1:{app.port}", "demo", TOKENS["backend"], ca=ca) as client:
        assert [each.key for each in client.instances(agent="visited")] == keys
        assert client.sleep(first.info.id).state == "asleep"
    processes = f"/sys/fs/cgroup/system.slice/{layout.INGRESS_UNIT}/cgroup.procs"
    statuses = f"grep -hE '^(Uid|CapPrm)' $(sed 's|.*|/proc/&/status|' {processes})"
    assert set(host.sh(statuses).split()) == {"Uid:", str(layout.INGRESS_UID), "CapPrm:", "0" * 16}


@pytest.mark.full
def test_an_open_websocket_keeps_an_agent_awake(app, agents):
    napper = agents("demo/napper")

    async def converse():
        url = f"wss://127.0.0.1:{app.port}/v1/agents/demo/napper/-/echo"
        headers = {"Authorization": f"Bearer {TOKENS['kiosk']}"}
        async with (
            aiohttp.ClientSession(headers=headers) as session,
            session.ws_connect(url, protocols=["echo"], ssl=app.trust) as line,
        ):
            generation = napper.info.generation
            await asyncio.sleep(5)  # it sleeps after 2 s
            await line.send_str("still there?")
            assert (await line.receive_str(), line.protocol) == ("still there?", "echo")
            assert (napper.info.state, napper.info.generation) == ("awake", generation)
            await line.close(code=4002)
            assert line.close_code == 4002

    asyncio.run(converse())
    eventually(lambda: napper.info.state == "asleep", 60)


@pytest.mark.full
def test_requests_are_answered_through_a_suspend_a_restart_and_a_crash(app, host, subject):
    body = os.urandom(2**19)
    digest = app.send(subject.name, body=body, method="PUT").read().decode()
    assert digest == hashlib.sha256(body).hexdigest()
    assert app.send(subject.name, f"/zeros?{len(body)}").read() == bytes(len(body))
    written, enough = [], threading.Event()

    def keep_writing():
        while not enough.wait(0.5):
            app.ask(subject.name, "/write", str(len(written)))
            written.append(str(len(written)))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(keep_writing)
        try:
            subject.call(control.SLEEP)
            stream = app.send(subject.name, "/events?100000")
            began = time.monotonic()
            assert stream.readline() == b"data: 0\n"
            lingering = pool.submit(app.ask, subject.name, "/linger", "2")
            time.sleep(0.5)
            host.restart_scheduler()
            before = len(written)
            eventually(lambda: writing.done() or len(written) > before, 60)
        finally:
            enough.set()
        writing.result()
        lingering.result()
    host.sh(f"systemctl kill --kill-whom=main --signal=KILL {SCHEDULER}")
    host.client.close()
    assert app.ask(subject.name)["disk"] == written
    # It sends five events a second, so the last of these came after both restarts.
    for number in range(1, 5 * int(time.monotonic() - began + 2)):
        assert (stream.readline(), stream.readline()) == (b"\n", b"data: %d\n" % number)
    stream.close()


@pytest.mark.full
def test_a_large_reply_keeps_its_large_packets_after_back_pressure(app, host, subject):
    def received():
        counters = host.sh(f"grep {layout.TAP}: /proc/{subject.info.pid}/net/dev")
        return list(map(int, counters.partition(":")[2].split()[:2]))

    with app.send(subject.name, f"/zeros?{2**25}") as reply:
        time.sleep(10)
        before = received()
        assert len(reply.read()) == 2**25
    size, packets = (now - then for now, then in zip(received(), before, strict=True))
    assert size / packets > 2**14


@pytest.mark.full
def test_a_reload_takes_a_new_certificate_and_refuses_a_bad_one(app, lab, host):
    def reload(certificate, key):
        for name, content in ((layout.TLS_CERT_FILE, certificate), (layout.TLS_KEY_FILE, key)):
            host.sh(f"cat > {layout.CURRENT}/{name}", input=content.decode())
        host.call(control.RELOAD)

    def served():
        return ssl.get_server_certificate(("127.0.0.1", app.port)).encode()

    old = [(lab.directory / "secrets" / name).read_bytes() for name in ("tls-cert", "tls-key")]
    new = certificates.issue()
    try:
        with pytest.raises(RefusedError, match="is not the key of"):
            reload(new[0], old[1])
        assert served() == old[0]
        reload(*new)
        assert served() == new[0]
    finally:
        reload(*(each.removesuffix(b"\n") for each in old))  # as `apply` wrote them
