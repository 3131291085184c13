"""Hosts whose agent has a store of every type, and what its guest would do with them."""

import hashlib
import io
import json
import signal
import subprocess
import sys
import tarfile

from redis import from_url

from fleetspec.contract import control, layout
from fleetspec.contract.groups import PROMPTS_ARCHIVE
from fleetspec.placement.placer import place
from fleetspec.render.desired import desired_hosts
from fleetspec.spec import git
from tests.native.bare_scheduler import Scheduler, install
from tests.support import specs
from tests.support.command import CHECKOUT

OLD, NEW = "a" * 40, "b" * 40
# A store in a file, for the `command` type.
CAT = ["sh", "-c", 'cat "$0" 2>&- || true']
PUT = ["sh", "-c", 'cat > "$0"']


class Site:
    """A fleet's hosts, whose agent has a store of every type."""

    def __init__(self, root, postgres, redis, crm, hosts):
        self.root, self.postgres, self.redis, self.crm = root, postgres, redis, crm
        self.commit = OLD
        self.secrets = {"SALES_KEY": "k" * 32, "PG": postgres.url, "REDIS": redis.url}
        notes = f"{root}/notes-{{instance}}"
        commands = {"capture": [*CAT, notes], "fingerprint": [*CAT, notes]}
        commands |= {"restore": [*PUT, notes], "erase": ["rm", "-f", notes]}
        self.group = {
            "consistency": "crash",
            "memory": [
                {"type": "postgres", "url": {"env": "PG"}},
                {"type": "redis", "url": {"env": "REDIS"}},
                {"type": "command", **commands},
            ],
            "vector_index": {"type": "pgvector", "url": {"env": "PG"}},
            "prompts": {"type": "git", "url": "file:///prompts"},
            "tools": {"type": "mcp", "service": "crm"},
            "models": {"chat": "big-1", "embedding": {"name": "embed-1", "dimensions": 2}},
        }
        self.spec = specs.document(
            {"clerk": {"count": 2, "consistency_group": "g"}},
            {n: specs.host(n, storage={"path": "/" + n, "reserve": "0%"}) for n in hosts},
            services={"crm": {"kind": "mcp", "url": crm.url}},
        )
        self.spec["consistency_groups"] = {"g": self.group}
        self.schedulers = {}
        self.apply()

    def apply(self):
        fleet = specs.load(self.spec)
        names = {key: git.artifact_name(key, self.commit) for key in fleet.repositories}
        self.placement = place(fleet, None)
        hosts = desired_hosts(fleet, self.placement, specs.ARTIFACTS, {"web": "web", **names})
        for name, desired in hosts.items():
            directory, storage = self.root / name, self.root / f"{name}-storage"
            subprocess.run(["rm", "-rf", directory], check=True)
            install(directory, desired, self.secrets)
            config = json.loads((directory / layout.HOST_FILE).read_text())
            (directory / layout.HOST_FILE).write_text(
                json.dumps(config | {"storage": f"{storage}"})
            )
            self._push_prompts(storage / "artifacts" / git.artifact_name("", self.commit))
            if name in self.schedulers:
                self.schedulers[name].reload()
            else:
                self.schedulers[name] = Scheduler(directory)

    def _push_prompts(self, artifact):
        if not artifact.exists():
            artifact.mkdir(parents=True)
            with tarfile.open(artifact / PROMPTS_ARCHIVE, "w:gz") as archive:
                member = tarfile.TarInfo("system.md")
                member.size = len(self.commit)
                archive.addfile(member, io.BytesIO(self.commit.encode()))
            digest = hashlib.sha256((artifact / PROMPTS_ARCHIVE).read_bytes()).hexdigest()
            (artifact / layout.CHECKSUMS).write_text(f"{digest}  {PROMPTS_ARCHIVE}\n")

    def close(self):
        for scheduler in self.schedulers.values():
            scheduler.close()


class Clerk:
    """Does what its guest would, with the credentials that its guest would be given."""

    def __init__(self, site, name):
        self.site, self.name, self.host = site, name, site.placement.instances[name]
        self.given = self.scheduler.start(name)
        self.id = self.call(control.INSTANCE).id
        self.notes = site.root / f"notes-{self.id}"
        self.sql("MEMORY", "CREATE TABLE facts (fact text PRIMARY KEY)")
        self.sql("VECTOR_INDEX", "CREATE TABLE vectors (fact text PRIMARY KEY, v vector(2))")

    @property
    def scheduler(self):
        return self.site.schedulers[self.host]

    def call(self, call, **fields):
        return self.scheduler.call(call, instance=self.name, **fields)

    def wake(self):
        self.given = self.scheduler.admit(self.name)
        return self.given

    def sql(self, store, statement):
        return self.site.postgres.sql(statement, self.given[f"{store}_URL"])

    def keys(self):
        return from_url(self.given["MEMORY_2_URL"], decode_responses=True)

    def write(self, fact):
        self.sql("MEMORY", f"INSERT INTO facts VALUES ('{fact}')")
        self.sql("VECTOR_INDEX", f"INSERT INTO vectors VALUES ('{fact}', '[1,2]')")
        with self.keys() as keys:
            keys.rpush(self.given["MEMORY_2_PREFIX"] + "facts", fact)
        for path in (self.notes, self.scheduler.disk(self.name)):
            with path.open("a") as file:
                file.write(f" {fact}")

    def facts(self):
        """After a wake. They must be the same in every layer."""
        self.wake()
        on_disk = self.scheduler.disk(self.name).read_text().split()[1:]
        with self.keys() as keys:
            assert keys.lrange(self.given["MEMORY_2_PREFIX"] + "facts", 0, -1) == on_disk
        assert self.notes.read_text().split() == on_disk
        assert self.sql("MEMORY", "SELECT fact FROM facts ORDER BY 1").split() == on_disk
        assert self.sql("VECTOR_INDEX", "SELECT fact FROM vectors ORDER BY 1").split() == on_disk
        return on_disk

    def with_a_past(self):
        self.write("a")
        self.call(control.CHECKPOINT, snapshot="then")
        self.write("b")
        return self

    def killed(self, step, call, **fields):
        self.scheduler.close()
        directory, request = self.scheduler.directory, json.dumps({"instance": self.name, **fields})
        command = [sys.executable, "-m", "tests.native.bare_scheduler", directory, step]
        done = subprocess.run([*command, call.name, request], cwd=CHECKOUT)
        assert done.returncode == -signal.SIGKILL
        self.site.schedulers[self.host] = Scheduler(directory)
