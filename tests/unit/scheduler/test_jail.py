"""A jail's CPU weight, in a directory that stands for its cgroup."""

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


def test_a_vm_is_favoured_no_longer_than_the_limit(jail, weight):
    async def outlast():
        with jail.favoured(at_most=0):
            before = weight()
            await asyncio.sleep(0.01)
            return before, weight()

    assert asyncio.run(outlast()) == (5000, 100)


def test_a_limit_ends_with_its_block(jail, weight):
    async def twice():
        with jail.favoured(at_most=0):
            pass
        between = weight()
        with jail.favoured():
            await asyncio.sleep(0.01)
            return between, weight()

    assert asyncio.run(twice()) == (100, 5000)
