"""What the first release stored still opens. format-1.json is its output: never write it anew."""

import json
import sqlite3
from pathlib import Path

import msgspec
import pytest

from fleetspec import spec
from fleetspec.contract.host import AgentConfig, HostConfig
from fleetspec.planning.intent import Intent
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.vault import Vault
from fleetspec.scheduler.state.database import Database

INSTANCE = "0123456789abcdef"


@pytest.fixture
def stored(tmp_path):
    for name, content in json.loads(Path(__file__).with_name("format-1.json").read_text()).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode("latin-1"))
    return tmp_path


def test_an_upgrade_moves_and_restarts_no_agent(stored):
    intent = Intent.of(spec.load(stored / "fleet.yaml"), ())
    assert intent.lock.placement == intent.found_lock.placement
    agent = (stored / "release/agents/demo/notes/agent.json").read_bytes()
    old, new = (
        msgspec.json.decode(agent, type=AgentConfig),
        intent.desired["one"].agents["demo/notes"],
    )
    # These two have safer defaults, and neither restarts an agent.
    assert msgspec.structs.replace(old, persist=None, snapshots=new.snapshots) == new
    host = msgspec.json.decode((stored / "release/host.json").read_bytes(), type=HostConfig)
    assert (host.fleet, host.ingress, host.tenants) == ("tiny", None, {})


def test_the_database_and_a_checkpoint_open_whole(stored):
    sqlite3.connect(stored / "state.db").executescript((stored / "state.sql").read_text())
    database = Database(stored / "state.db")
    row, (checkpoint,) = database.named("demo", "notes", ""), database.checkpoints(INSTANCE)
    assert (row.generation, row.quarantined, database.counts.instances["demo"]) == (3, False, 1)

    vault = Vault(stored / INSTANCE, "tiny", "demo", Keyring([b"a key for this test alone"]))
    manifest = vault.read_manifest(checkpoint.info.id)
    vault.check_payloads(manifest)
    memory, disk = stored / "memory", stored / "disk"
    memory.write_bytes(bytes(8192))
    vault.unseal_memory(manifest, memory)
    vault.unseal_disk(manifest, disk)
    assert memory.read_bytes() == bytes(4096) + b"m" * 4096
    assert (disk.read_bytes(), vault.unseal_vmstate(manifest.id)) == (b"d" * 4096, b"vm state")
