"""A frozen cgroup stops both the guest and Firecracker's API."""

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control, layout
from tests.support.waiting import eventually


@pytest.mark.full
@pytest.mark.needs("liveness", "subject")
def test_a_hung_guest_is_replaced_while_a_sleep_waits_for_it(host, agents):
    watched = agents("demo/watched")
    watched.write("one")
    watched.sh("echo lost > /run/memory; echo kept > /data/hang-test; sync")
    hung = watched.info
    host.sh(f"echo 1 > /sys/fs/cgroup/{layout.VMS_CGROUP}/{hung.id}/cgroup.freeze")
    with pytest.raises(RefusedError, match="did not answer for 30 s"):
        watched.call(control.SLEEP)

    def is_replaced():
        info = watched.info
        return info.generation > hung.generation and info.state == "awake" and info.coherent

    eventually(is_replaced, 180)
    assert "did not answer" in watched.info.notice
    assert watched.sh("cat /data/hang-test; test ! -e /run/memory") == "kept"
    assert "did not answer" in watched.events("lose-memory")[-1].detail
    assert "its console said" in watched.call(control.LOGS).text
    assert any("demo/watched" in line for line in host.call(control.STATUS).warnings)
