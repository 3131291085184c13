"""Any order of writes, sleeps, checkpoints, merges, restores and prunings keeps the right bytes.

The files are real, and memory changes arrive as Firecracker delivers them: as sparse diffs.
"""

import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fleetspec.scheduler.snapshots import digests, disk, memory, overlay
from fleetspec.scheduler.snapshots.layers import LayerStore
from fleetspec.scheduler.system import files
from fleetspec.scheduler.system.files import PAGE
from fleetspec.scheduler.system.storage import new_id

PAGES, BLOCKS = 300, 6
KEY = b"k" * 32
TEMPLATE = b"".join(bytes([number % 3]) * PAGE for number in range(PAGES))

# Few values, so that pages often return to zeros or to what the template has.
values = st.integers(0, 3)


def differences(then, now):
    pages = ((start, start + PAGE) for start in range(0, len(now), PAGE))
    return files.merged(page for page in pages if then[slice(*page)] != now[slice(*page)])


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        for directory in ("packs", "ram", "jail"):
            (self.root / directory).mkdir()
        self.template, self.disk = self.root / "template", self.root / "disk"
        self.template.write_bytes(TEMPLATE)
        self.disk.write_bytes(bytes(BLOCKS * digests.BLOCK))
        self.checkpoints, self.parent = {}, None
        self.store = LayerStore(self.root, KEY)
        self.start(self.template, [], ())

    def start(self, loaded, inherited, chain):
        self.inherited, self.chain = inherited, chain
        self.overlay = overlay.Overlay(loaded, None, [])
        self.ram = bytearray(loaded.read_bytes())
        self.sealed = bytes(self.ram)
        self.written, self.freed = set(), set()

    def capture(self, diff, place):
        new, changed = self.root / place / "new", self.root / place / "changed"
        with new.open("wb") as file:
            file.truncate(len(self.ram))
            for page in self.written if diff else range(PAGES):
                os.pwrite(file.fileno(), self.ram[page * PAGE : (page + 1) * PAGE], page * PAGE)
        freed = files.merged((page * PAGE, (page + 1) * PAGE) for page in self.freed)
        fresh = overlay.absorb(self.overlay, new, changed, freed, diff=diff)
        assert fresh == differences(self.sealed, self.ram)
        dirty = files.merged([*self.overlay.dirty, *fresh])
        self.overlay = overlay.Overlay(self.overlay.loaded, changed, dirty)
        covers = files.size_of(files.merged([*self.inherited, *dirty]))
        self.chain = (*self.chain, self.store.seal(self.overlay, fresh, covers))
        self.written, self.sealed = set(), bytes(self.ram)
        return self.chain

    def wake(self, chain, expected):
        loaded = self.root / new_id()
        files.clone(self.template, loaded)
        covered = memory.unseal([self.store.file(layer.file) for layer in chain], loaded)
        self.start(loaded, covered, chain)
        assert self.ram == expected
        assert files.size_of(covered) == chain[-1].covers

    @precondition(lambda self: len(self.chain) > 1)
    @rule(choice=st.integers(0, 9))
    def merge(self, choice):
        first, draft = choice % (len(self.chain) - 1), self.root / "draft"
        merged = self.store.adopt(self.store.merge(self.chain[first:], draft), draft)
        assert first or merged.holds == merged.covers
        self.chain = (*self.chain[:first], merged)

    @rule(first=st.integers(0, PAGES - 1), count=st.sampled_from([1, 40]))
    def free_memory(self, first, count):
        for page in range(first, min(PAGES, first + count)):
            self.ram[page * PAGE : (page + 1) * PAGE] = bytes(PAGE)
            self.freed.add(page)

    @rule(first=st.integers(0, PAGES - 1), count=st.sampled_from([1, 2, 280]), value=values)
    def write_memory(self, first, count, value):
        for page in range(first, min(PAGES, first + count)):
            self.ram[page * PAGE : (page + 1) * PAGE] = bytes([value]) * PAGE
            self.written.add(page)
            self.freed.discard(page)

    @rule(block=st.integers(0, BLOCKS - 1), value=values)
    def write_disk(self, block, value):
        with self.disk.open("r+b") as file:
            os.pwrite(file.fileno(), bytes([value]) * 100, block * digests.BLOCK + 7)

    @rule(diff=st.booleans(), place=st.sampled_from(["ram", "jail"]))
    def sleep_and_wake(self, diff, place):
        self.wake(self.capture(diff, place), bytes(self.ram))

    @rule(diff=st.booleans(), place=st.sampled_from(["ram", "jail"]))
    def checkpoint(self, diff, place):
        name = new_id()
        earlier = self.root / self.parent if self.parent in self.checkpoints else None
        sealed = disk.seal(self.disk, self.root / name, self.root / "packs" / name, KEY, earlier)
        assert sealed.digest == digests.of_sparse(self.disk)
        if earlier and self.checkpoints[self.parent][2] == self.disk.read_bytes():
            assert name not in sealed.packs_used
        saved = (self.capture(diff, place), bytes(self.ram), self.disk.read_bytes())
        self.checkpoints[name], self.parent = (*saved, sealed.packs_used), name

    @precondition(lambda self: self.checkpoints)
    @rule(choice=st.integers(0, 9))
    def restore(self, choice):
        self.parent = list(self.checkpoints)[choice % len(self.checkpoints)]
        sealed, ram, content, _ = self.checkpoints[self.parent]
        disk.unseal(self.root / self.parent, self.root / "packs", KEY, len(content), self.disk)
        assert self.disk.read_bytes() == content
        self.wake(sealed, ram)

    @precondition(lambda self: self.checkpoints)
    @rule(choice=st.integers(0, 9))
    def prune(self, choice):
        del self.checkpoints[list(self.checkpoints)[choice % len(self.checkpoints)]]
        needed = {pack for *_, packs in self.checkpoints.values() for pack in packs}
        for pack in (self.root / "packs").iterdir():
            if pack.name not in needed:
                pack.unlink()

    @invariant()
    def the_template_never_changes(self):
        assert self.template.read_bytes() == TEMPLATE

    def teardown(self):
        shutil.rmtree(self.root)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=25, stateful_step_count=20)
