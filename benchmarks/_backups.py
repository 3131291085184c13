"""Copies one sleeper's backup into many, each with its own id, name, record and manifests.

The copies share the original's key, so that its sealed files open for them.
"""

from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from fleetspec.contract.host import fingerprint
from fleetspec.contract.manifest import Manifest, Signed
from fleetspec.scheduler.backup import records
from fleetspec.scheduler.migration import exports
from fleetspec.scheduler.snapshots import frames
from fleetspec.scheduler.snapshots.keys import Keyring
from fleetspec.scheduler.system.storage import new_id


class Original:
    def __init__(self, store, fleet, tenant_key, instance_id):
        self._store, self._root = store, f"lab/{fingerprint(fleet)}"
        self._tenant = Keyring([tenant_key])
        record = self._get(f"{records.RECORDS}/{instance_id}")
        self._entry = msgspec.msgpack.decode(record, type=records.Entry)
        self._key = self._tenant.unwrap(self._entry.key, instance_id, "the record")
        self._contents = records.contents_of(self._entry, self._key)
        self._objects = records.objects_of(instance_id)
        sealed = self._get(f"{self._objects}/{self._contents.export}")
        opened = frames.unseal_small(sealed, self._key)
        self._export = msgspec.msgpack.decode(opened, type=exports.Export)

    def copy_to(self, keys):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._copy, keys))

    def _copy(self, key):
        export, newest = self._export, self._tenant.newest
        row = replace(export.row, id=new_id(), key=key)
        ids = {old: new_id() for old in export.manifests}  # A host's index needs each only once.

        def renamed(value, kind):
            """Put the new ids of checkpoints in a record, wherever the old ones are."""
            text = msgspec.json.encode(value).decode()
            for old, new in ids.items():
                text = text.replace(f"snapshots/{old}", f"snapshots/{new}")
                text = text.replace(f'"{old}"', f'"{new}"')
            return msgspec.json.decode(text, type=kind)

        def signed(content):
            was = msgspec.json.decode(content, type=Signed)
            manifest = renamed(msgspec.json.decode(was.manifest, type=Manifest), Manifest)
            raw = msgspec.json.encode(replace(manifest, instance=row.id, instance_name=row.name))
            return msgspec.json.encode(
                replace(was, signature=newest.sign(raw), manifest=msgspec.Raw(raw))
            )

        checkpoints = tuple(replace(each, instance_id=row.id) for each in export.checkpoints)
        copy = renamed(replace(export, row=row, checkpoints=checkpoints), exports.Export)
        copy = replace(copy, manifests={ids[old]: signed(m) for old, m in export.manifests.items()})
        objects, name = records.objects_of(row.id), records.name_directory(newest, row.name)
        for old, new in zip(export.files, copy.files, strict=True):
            self._store.copy(f"{self._root}/{self._objects}/{old}", f"{self._root}/{objects}/{new}")
        contents = msgspec.msgpack.encode(replace(self._contents, row=copy.row))
        sealed = {"contents": frames.seal_small(contents, self._key), "name": name}
        entry = replace(self._entry, key=newest.wrap(self._key, row.id), **sealed)
        for path, content in (
            (f"{objects}/{self._contents.export}", exports.seal(copy, self._key)),
            (f"{name}/{row.id}", b""),
            (f"{records.RECORDS}/{row.id}", msgspec.msgpack.encode(entry)),
        ):
            self._store.put(f"{self._root}/{path}", content)

    def _get(self, name):
        return bytes(self._store.get(f"{self._root}/{name}").bytes())
