"""The files that release 176145e stored. Its own code wrote the archive: never write it anew.

| Directory | Holds |
|---|---|
| `release`, `storage` | The host `alpha` of the fleet `shop`, with its databases as SQL text |
| `bucket` | That host's backup |
| `captures` | The contents of a PostgreSQL store and of a Redis store |
| `records` | One file of each remaining format |

The agent `sales/clerk` has the users Ann and Bob, and its user Eve was erased.
"""

import contextlib
import json
import sqlite3
import tarfile
from pathlib import Path

COMMIT = "176145e"
ANN, BOB, EVE = (f"sales/clerk/{name}@example.com" for name in ("ann", "bob", "eve"))
# What Ann's disk holds. It had a checkpoint after each word.
ANNS_FACTS = ["first", "second", "restart", "before-restore", "scheduled", "last"]
TENANT_KEY = "k" * 32


def unpack(directory):
    with tarfile.open(Path(__file__).with_name(f"{COMMIT}.tar.gz")) as archive:
        archive.extractall(directory, filter="data")
    for dump in (directory / "storage").glob("*.sql"):
        with contextlib.closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(dump.read_text())
        dump.unlink()
    path = directory / "release/host.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"storage": f"{directory}/storage"}))
    return directory
