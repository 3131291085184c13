"""Makes thousands of sleepers from a real one, while the scheduler is stopped.

Each has its own id, uid, row, level in the meter, key file and signed manifest. Its disk is a
reflink and its sealed memory a hard link, so its key file holds the original's key.
"""

import json
import os
import time
from unittest import mock

import installed
import msgspec
from msgspec.structs import replace

from fleetspec.scheduler.lifecycle.instance import ROW_FILE
from fleetspec.scheduler.snapshots import vault
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.snapshots.layers import LAYERS
from fleetspec.scheduler.state.database import Database
from fleetspec.scheduler.state.itemization import Owner
from fleetspec.scheduler.state.meter import Meter
from fleetspec.scheduler.state.rows import InstanceRow
from fleetspec.scheduler.system import files, release
from fleetspec.scheduler.system.storage import new_id

BATCH = 2000


def is_hashed(directory):
    snapshot = json.loads((directory / ROW_FILE).read_text())["sleep"]
    return vault.peek(directory, snapshot).disk.digest is not None


def write(path, content):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(descriptor, content)
    os.close(descriptor)


class Original:
    def __init__(self, directory):
        loaded = release.load(installed.RELEASE)
        self.row = msgspec.json.decode((directory / ROW_FILE).read_bytes(), type=InstanceRow)
        self.keyring = Keyring(loaded.tenants[self.row.tenant].keys)
        self.owner = (loaded.host.fleet, self.row.tenant, self.keyring)
        self.vault = vault.Vault(directory, *self.owner)
        self.manifest = self.vault.read_manifest(self.row.sleep)

    def copy(self, instances, key, uid):
        row = replace(self.row, id=new_id(), key=key, uid=uid)
        directory = instances / row.id
        for name in ("", vault.PACKS, LAYERS, vault.SNAPSHOTS, f"{vault.SNAPSHOTS}/{row.sleep}"):
            os.mkdir(f"{directory}/{name}")
        self.keyring.write_instance_key(directory / vault.KEY, row.id, self.vault.key)
        for name in self.manifest.artifacts:
            os.link(f"{self.vault.directory}/{name}", f"{directory}/{name}")
        disk = directory / row.disk
        assert files.clone(f"{self.vault.directory}/{row.disk}", disk)
        os.chown(disk, uid, uid)
        in_place = replace(self.manifest.disk, stamp=files.stamp(disk))
        manifest = replace(self.manifest, instance=row.id, instance_name=row.name, disk=in_place)
        vault.Vault(directory, *self.owner).write_manifest(manifest)
        write(f"{directory}/{ROW_FILE}", msgspec.json.encode(row))
        return row


async def populate(storage, originals, names):
    """`names` are pairs of tenant and key. One sync at the end stands for all the others."""
    os.umask(0o077)
    instances = storage / "instances"
    instances.mkdir(parents=True)
    database, meter = Database(storage / "state.db"), Meter.open(storage / "meter.db")
    with mock.patch.multiple(files, replace=write, sync=lambda _: None):
        for start in range(0, len(names), BATCH):
            batch = names[start : start + BATCH]
            rows = [originals[t].copy(instances, k, database.new_uid()) for t, k in batch]
            await database.save(*rows)
            for row in rows:
                owner = Owner(row.tenant, row.agent, row.id)
                meter.users.begin_level(owner, row.stored_bytes, time.time())
            await meter.write()
    os.sync()
