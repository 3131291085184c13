"""Callers through a restart of the scheduler, and the ingress's real processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetspec.contract import control, layout
from tests.support.shop import create, document
from tests.support.waiting import eventually


def open_requests(host):
    return sum(
        each.vm.callers.open for each in list(host.manager.registry.loaded.values()) if each.vm
    )


def test_streams_and_held_requests_outlast_the_scheduler(single):
    host, streaming = single.host, create(single)
    streams = [single.open("GET", f"{streaming}/-/ticks") for _ in range(5)]
    host.crash()
    with ThreadPoolExecutor() as pool:
        held = pool.submit(single.ask, "POST", "/v1/agents/sales/clerk/1/-/", b"once")
        listing = pool.submit(single.ask, "GET", "/instances")
        assert [len(each.read(120)) for each in streams] == [120] * 5
        host.start()
        assert (held.result().body["notes"], listing.result().status) == (["once"], 200)
    eventually(lambda: open_requests(host) == 5)
    host.loop.call_soon_threadsafe(host.machine(streaming.rpartition("/")[2]).die)
    with pytest.raises(Exception, match=r"IncompleteRead|reset"):
        streams[0].read()


def test_a_stream_whose_vm_ended_meanwhile_is_cut(single):
    path = create(single)
    stream = single.open("GET", f"{path}/-/ticks")
    single.host.crash()
    single.host.machine(path.rpartition("/")[2]).die()
    single.host.start()
    with pytest.raises(Exception, match=r"IncompleteRead|reset"):
        stream.read()


SERVICE = """
import sys
from fleetspec.contract import layout
from fleetspec.ingress import service
layout.GUEST_ADDRESS = "127.0.0.1"
service.main("runtime", sys.argv[1])
"""


def test_the_service_has_an_unprivileged_worker_for_each_cpu_and_replaces_a_dead_one(start):
    fleet = start(document(hosts=("alpha",)), with_workers=False)
    fleet.root.chmod(0o711)
    with subprocess.Popen([sys.executable, "-c", SERVICE, fleet.host.link_path]) as service:
        try:
            children = Path(f"/proc/{service.pid}/task/{service.pid}/children")
            fleet.host.call(control.CHECK_INGRESS)
            workers = children.read_text().split()
            assert len(workers) == len(os.sched_getaffinity(0))
            for pid in (service.pid, *workers):
                status = Path(f"/proc/{pid}/status").read_text()
                assert "Uid:" + f"\t{layout.INGRESS_UID}" * 4 in status
                assert "CapPrm:\t0000000000000000" in status
            path = create(fleet)
            assert fleet.ok("GET", "/v1/openapi.json")["openapi"] == "3.1.0"
            with fleet.open("GET", f"{path}/-/ticks"):
                for pid in workers:
                    os.kill(int(pid), signal.SIGKILL)
                eventually(lambda: open_requests(fleet.host) == 0)
            assert fleet.ok("POST", f"{path}/-/", b"again")["notes"] == ["again"]
        finally:
            service.terminate()
    assert service.returncode == 0
