"""A jail's CPU weight and pressure, in a directory that stands for its cgroup."""

import asyncio
from types import SimpleNamespace

import pytest

from fleetspec.scheduler.vm import jail as jails


@pytest.fixture
def weight(tmp_path, monkeypatch):
    monkeypatch.setattr(jails, "_CGROUPS", tmp_path)
    (tmp_path / "vm").mkdir()
    return lambda: int((tmp_path / "vm/cpu.weight").read_text())


@pytest.fixture
def jail(tmp_path, weight):
    return jails.Jail(SimpleNamespace(jails=tmp_path / "jails"), "vm")


@pytest.mark.parametrize(("lingering", "later"), [(0, 100), (3600, 1000)])
def test_a_vm_stays_favoured_only_as_long_as_asked(jail, weight, lingering, later):
    async def favour():
        with jail.favoured(lingering=lingering):
            during = weight()
        await asyncio.sleep(0.01)
        return during, weight()

    assert asyncio.run(favour()) == (1000, later)


def test_the_end_of_one_favour_does_not_end_the_next(jail, weight):
    async def twice():
        with jail.favoured():
            pass
        with jail.favoured():
            await asyncio.sleep(0.01)
            return weight()

    assert asyncio.run(twice()) == 1000


def test_a_vm_is_starved_while_none_of_its_threads_runs(jail, tmp_path):
    assert jail.starved_seconds() == 0
    (tmp_path / "vm/cpu.pressure").write_text(
        "some avg10=23.26 avg60=21.70 avg300=20.23 total=246730493\n"
        "full avg10=19.68 avg60=18.28 avg300=17.06 total=204500000\n"
    )
    assert jail.starved_seconds() == 204.5
