"""Each pause makes QEMU leave its CPU loop, which is when an uncorrected one hangs a guest."""

import pytest

from benchmarks import hang
from fleetspec.lab import vm


@pytest.mark.full
@pytest.mark.needs("subject")
def test_a_busy_guest_outlasts_pauses_of_its_host(lab, host, subject):
    assert not vm.can_hang_guests()
    subject.write("one")
    subject.sh(f"touch /run/rounds; {hang.BUSY}")
    try:
        outcome = hang.watch(host, subject, 40, hang.STOPS_EACH_SECOND)
    finally:
        lab.set_clock(host.name)
    assert outcome["failure"] is None and outcome["stops"] > 0
