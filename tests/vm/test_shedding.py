"""A real guest on a volume that runs out. tests/sim/test_pressure.py has the other cases."""

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support.lab_host import STORAGE
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.needs("subject")]


BALLAST = f"{STORAGE}/ballast"
WRITER = "while [ -e /data/on ]; do head -c 500000 /dev/urandom >>/data/big; sync; sleep 0.5; done"


def test_a_guest_that_fills_the_volume_sleeps_and_returns_with_its_memory(host, subject):
    subject.write("kept")
    subject.sh(f"touch /data/on; setsid sh -c '{WRITER}' >/dev/null 2>&1 &")
    free, total, block = map(int, host.sh(f"stat -f -c '%a %b %S' {STORAGE}").split())
    try:
        # The default reserve is 5%, so this leaves two fifths of it.
        host.sh(f"fallocate -l {(free - total // 50) * block} {BALLAST}")
        eventually(lambda: "out of storage" in (subject.info.notice or ""), 120)
        with pytest.raises(RefusedError, match="free some space"):
            subject.ask()
        assert any("out of storage" in line for line in host.call(control.STATUS).problems)
        subject.sh("true")
        eventually(lambda: subject.info.state == "asleep", 120)
    finally:
        host.sh(f"rm -f {BALLAST}")
    eventually(lambda: subject.info.state == "awake", 120)
    subject.sh("rm /data/on; sleep 1; rm /data/big")
    assert subject.facts() == ["kept"]
