"""Which packages the scheduler loads. Each case runs it in a process of its own."""

import json
import subprocess
import sys

import pytest

from fleetspec.contract import control, layout
from fleetspec.scheduler.control.calls import Calls
from fleetspec.scheduler.control.migration_calls import MigrationCalls
from tests.native.bare_scheduler import install
from tests.support import specs
from tests.support.ports import free_port

PROGRAM = """
import asyncio, json, os, sys
from pathlib import Path
from unittest import mock
from fleetspec.contract import control
from fleetspec.scheduler import daemon

async def main(current, *later):
    scheduler = daemon.Scheduler(current, "runtime")
    manager = scheduler.manager
    daemon.layout.INGRESS_SOCKET = "link.sock"
    os.chdir(current.parent)
    systemd = mock.Mock(daemon.Systemd, parked=[])
    await daemon.Listeners(scheduler, systemd, "runtime").start_scheduler()
    daemon.server.application(manager, scheduler.calls)
    for release in later:
        current.rename(current.with_name("old"))
        release.rename(current)
    await scheduler.calls.reload(control.Nothing())
    await asyncio.sleep(0)
    status = await scheduler.calls.status(control.Nothing())
    print(json.dumps({
        "modules": list(sys.modules),
        "membership": status.health.standing,
        "backs up": status.backup is not None,
        "groups": type(manager.hooks.groups).__name__,
        "erases backups": manager.hooks.backup is not None,
    }), flush=True)
    os._exit(0)

asyncio.run(main(*map(Path, sys.argv[1:])))
"""
OPTIONAL = (
    *(
        "ingress",
        "gateway",
        "actions",
        "backup",
        "applications",
        "migration",
        "inspection",
        "groups",
        "tracing",
    ),
    *("stores.postgres", "stores.redis", "stores.command", "stores.mcp", "stores.worker"),
    "stores.chroma",
)


def release(directory, agent=None, **sections):
    hosts = {"alpha": specs.host("alpha", storage={"reserve": "0%"})}
    desired = specs.desired(specs.document({"clerk": agent or {}}, hosts, **sections))["alpha"]
    install(directory, desired, {ref.source[0]: "k" * 32 for ref in desired.secrets.values()})
    path, storage = directory / layout.HOST_FILE, str(directory.parent / "storage")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"storage": storage}))
    return directory


def run(*releases):
    report = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *releases]))
    loaded = {name for name in OPTIONAL if f"fleetspec.scheduler.{name}" in report["modules"]}
    return report | {"loaded": loaded}


def test_a_minimal_fleet_loads_only_the_core(tmp_path):
    assert run(release(tmp_path / "current"))["loaded"] == set()


@pytest.mark.parametrize("name", ["backup.json", "buckets/earlier/address", "unerased/id"])
def test_erasures_reach_stores_and_buckets_that_the_spec_no_longer_names(tmp_path, name):
    for path in (tmp_path / "storage" / name, tmp_path / "storage/stores/id.json"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    report = run(release(tmp_path / "current"))
    assert (report["groups"], report["erases backups"]) == ("Groups", True)


def test_a_lost_host_stays_lost_when_the_spec_has_no_backup(tmp_path):
    (tmp_path / "storage").mkdir()
    (tmp_path / "storage/standing.json").write_text('{"boot": "", "lost": "declaration"}')
    assert run(release(tmp_path / "current"))["membership"] == "lost"


def test_a_reload_loads_what_the_new_release_uses(tmp_path):
    keys = {"access_key": {"env": "ID"}, "secret_key": {"env": "KEY"}}
    later = release(
        tmp_path / "later",
        {"risk": "plain"},
        risk_policies={"plain": {"tiers": {"low": {}}, "default": "low"}},
        backup={"endpoint": "http://127.0.0.1:1", "url": "s3://vault/fleet", **keys},
        ingress={"address": "127.0.0.1", "port": free_port()},
    )
    report = run(release(tmp_path / "current"), later)
    assert report["loaded"] >= {"ingress", "gateway", "actions", "backup"}
    assert report["backs up"]


def test_every_control_call_has_a_handler():
    """The server finds a handler by name only when its call arrives."""
    names = {call.name for call in vars(control).values() if isinstance(call, control.Call)}
    assert names <= {*vars(Calls), *vars(MigrationCalls)}
