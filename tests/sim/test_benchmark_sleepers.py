"""The density benchmark makes its sleepers with the scheduler's own modules."""

import os
import runpy
import sys
from types import SimpleNamespace

from fleetspec.contract import control
from fleetspec.scheduler.system import files
from tests.support import specs
from tests.support.command import CHECKOUT


def test_a_copied_sleeper_wakes_with_the_originals_memory(simulate, monkeypatch):
    sim = simulate(specs.document({"clerk": {"per_user": {"max": 9}}}))
    instance_id = sim.write("sales/clerk/original", "a fact").instance_id
    sim.call(control.SLEEP, instance="sales/clerk/original")
    sim.advance(5)
    sim.crash(seconds=60)
    storage, clone = sim.host.storage, files.clone
    directory = (storage / "instances").rename(storage / "originals") / instance_id
    for path in storage.glob("state.db*"):
        path.unlink()

    monkeypatch.setitem(sys.modules, "installed", SimpleNamespace(RELEASE=sim.host.current))
    monkeypatch.setattr(files, "clone", lambda *paths: clone(*paths) or True)  # as with reflinks
    monkeypatch.setattr(os, "umask", lambda _: None)
    monkeypatch.setattr(os, "sync", lambda: None)
    sleepers = SimpleNamespace(**runpy.run_path(CHECKOUT / "benchmarks/on_host/sleepers.py"))
    assert sleepers.is_hashed(directory)
    originals, names = {"sales": sleepers.Original(directory)}, [("sales", "ann"), ("sales", "bob")]
    copying = sim.kernel.loop.create_task(sleepers.populate(storage, originals, names))
    sim.advance(60)
    copying.result()
    assert sim.request("sales/clerk/bob").memory == {"a fact"}
