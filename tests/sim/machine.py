"""Fake VMs and the hardware that they run on. Both outlive a crash of the scheduler."""

import asyncio
import contextlib
import errno
import itertools
import json
import os

from fleetspec.contract import layout
from tests.sim.guest import PAGE, PAGES, Guest, Memory
from tests.sim.internals import RAM, api
from tests.sim.operation import Disconnected

MIB = 2**20
GIB = 2**30


class Hardware:
    """One host's memory, storage and VMs. Tests change its attributes to cause shortages."""

    def __init__(self, world):
        self.world = world
        self.total_memory = 8 * GIB
        self.other_memory = 0  # What processes other than VMs use.
        self.total_storage = self.free_storage = 100 * GIB
        self.machines = []  # The live ones.
        # The shares of the time for which each VM runs, and for which it waits for a CPU.
        self.used_share = self.starved_share = 0

    def used_memory(self):
        """A guest uses all the memory that it declares, from the moment that it is loaded."""
        return self.other_memory + sum(machine.memory_bytes for machine in self.machines)

    def require_storage(self):
        if self.free_storage <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class World:
    """What the VMs of all hosts share, including the record of the rules that were broken."""

    def __init__(self, kernel, behaviour):
        self.kernel, self.behaviour = kernel, behaviour
        self.violations = []  # Pairs of a kind and a description.
        self.machines = []  # The live ones.
        self.has_failover = False  # A host that was taken over may then still have a cut-off VM.
        self.generations = {}  # The last that ran, by instance id.
        self.pids = itertools.count(100)


class Machine:
    """A Firecracker process. It holds its files open, as the jail's bind mounts do."""

    def __init__(self, hardware, instance_id, root, inputs, generation):
        self._hardware, self._world = hardware, hardware.world
        self.id, self.root, self.generation = instance_id, root, generation
        self.pid, self.uid = next(self._world.pids), 0
        self.alive, self.paused = True, True
        self.guest = self.memory = None
        self.console = ""
        self.memory_bytes = 0
        # The scheduler writes a small diff to RAM and a large one to disk. Both must be tried.
        self.private_bytes = self._world.kernel.random.choice((MIB, 64 * MIB))
        self.overflows_ram = False  # Its diff holds more freed pages than the tmpfs can.
        self.written_bytes = 0
        self.limits = None
        self.destinations = None  # What its egress allows, or None if that is closed.
        self.on_attention = lambda: None
        self.on_log_request = lambda _: None
        self._log_turn = None
        self._has_run = self._hung_for_good = False
        self._waiters = []
        self._image = inputs[layout.IMAGE_DRIVE].read_text().removeprefix("image-")
        self._files = {
            name: os.open(inputs[name], mode)
            for name, mode in ((layout.DISK, os.O_RDWR), (api.MEMORY, os.O_RDONLY))
            if name in inputs
        }
        hardware.machines.append(self)
        self._world.machines.append(self)

    @property
    def answers(self):
        return self.alive and not self.paused and not self.guest.hung

    def boot(self):
        config = json.loads((self.root / layout.VM_FILE).read_bytes())
        self._start(Memory(), config["machine-config"]["mem_size_mib"] * MIB)
        self.paused, self._has_run = False, True
        if self._image in self._world.behaviour.unbootable_images:
            self.die("Kernel panic - not syncing")

    def load(self):
        saved = json.loads((self.root / api.VMSTATE).read_bytes())
        self._start(Memory(self._files[api.MEMORY]), saved["memory_bytes"])
        self.guest.hung = self._hung_for_good = saved["hung"]

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False
        if not self._has_run:
            self._has_run = True
            self._check_first_resume()
        self.announce()

    def snapshot(self, directory, *, diff):
        """Like Firecracker, write into an existing file, and forget which pages were dirty."""
        self.guest.flush()
        pages, self.memory.dirty = self.memory.dirty, set()
        self._hardware.require_storage()
        if directory == RAM and self.overflows_ram:
            self.memory.dirty = pages
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        saved = {"memory_bytes": self.memory_bytes, "hung": self._hung_for_good}
        (self.root / directory / api.NEW_VMSTATE).write_text(json.dumps(saved))
        target = os.open(self.root / directory / api.NEW_MEMORY, os.O_WRONLY | os.O_CREAT, 0o600)
        os.ftruncate(target, PAGES * PAGE)
        for number in pages if diff else range(PAGES):
            os.pwrite(target, self.memory.page(number), number * PAGE)
        os.close(target)

    def hang(self, last_words="", seconds=None):
        """The guest stops answering. A hang with no end is in its memory, so snapshots keep it."""
        self.guest.hung, self._hung_for_good = True, seconds is None
        self.console += last_words
        if seconds is not None:
            self._world.kernel.loop.call_later(seconds, self.recover)

    def recover(self):
        self.guest.hung = self._hung_for_good = False
        self.announce()

    def crash_agent(self, status=1, out_of_memory=False):
        self.guest.crash_agent(status, out_of_memory)
        if self.guest.state["revision"]:
            self.on_attention()

    async def append(self, fact):
        """Append to the write log, as the SDK does."""
        reply = await self._ask_log([json.dumps(fact)])
        if reply.error:
            raise Disconnected(reply.error)

    async def replay(self):
        """Apply what the write log owes, and return any failure. A fact is remembered once."""
        while self.guest.state.get("must_replay"):
            reply = await self._ask_log([])
            if reply.error:
                return reply.error
            for fact in (json.loads(each.entry) for each in reply.entries):
                self._world.behaviour.replayed.append(fact)
                if fact not in self.guest.facts_on_disk():
                    self.guest.remember(fact)
            self.guest.state["must_replay"] = bool(reply.entries)
        return None

    async def _ask_log(self, entries):
        """The turn is the loop's, because a crash of the scheduler ends its requests here."""
        loop, guest = asyncio.get_running_loop(), self.guest
        if self._log_turn is None or self._log_turn[0] is not loop:
            self._log_turn = (loop, asyncio.Lock())
        async with self._log_turn[1]:
            if guest.state.get("unanswered"):  # A real guest has gone on asking meanwhile.
                earlier = guest.state["unanswered"]
                if not (await self._repeat(earlier)).error and earlier["entries"]:
                    guest.remember(json.loads(earlier["entries"][0]))
            request = {"id": os.urandom(8).hex(), "after": guest.state["log_index"]}
            return await self._repeat(request | {"entries": entries})

    async def _repeat(self, request):
        guest = self.guest
        guest.state["unanswered"] = request
        while self.alive:
            if self.answers and not (guest.state["frozen"] and request["entries"]):
                if guest.log_reply and guest.log_reply.id == request["id"]:
                    guest.state["unanswered"] = None
                    if not guest.log_reply.error:
                        guest.state["log_index"] = guest.log_reply.index
                    return guest.log_reply
                self.on_log_request(json.dumps(request).encode())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    await self.until(
                        lambda: guest.log_reply and guest.log_reply.id == request["id"]
                    )
                    await asyncio.sleep(0.05 * guest.state["frozen"] + 0.05 * self.paused)
        raise Disconnected("the VM ended")

    def die(self, last_words=""):
        if self.alive:
            self.alive = False
            self.console += last_words
            self._hardware.machines.remove(self)
            self._world.machines.remove(self)
            for descriptor in self._files.values():
                os.close(descriptor)
            self.announce()

    async def until(self, condition):
        """Wait until the condition holds or the VM has ended."""
        while self.alive and not condition():
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]

    def announce(self):
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _start(self, memory, size):
        world, hardware = self._world, self._hardware
        self.memory, self.memory_bytes = memory, size
        disk = self._files[layout.DISK]
        self.guest = Guest(world.kernel, world.behaviour, memory, disk, self._image)
        # A guest that has the host to itself may declare more memory than the host has.
        if size < hardware.used_memory() - hardware.other_memory > hardware.total_memory:
            used, total = hardware.used_memory() // MIB, hardware.total_memory // MIB
            self._violate("over_admissions", f"brought the VMs to {used} MiB of {total} MiB")

    def _check_first_resume(self):
        world = self._world
        if not self.guest.resume():
            self._violate("double_resumes", "resumed memory that is older than its disk")
        others = (other for other in world.machines if other is not self and other.id == self.id)
        if any(each._hardware is self._hardware or not world.has_failover for each in others):
            self._violate("double_resumes", "runs beside another VM of the same instance")
        if self.generation <= (last := world.generations.get(self.id, 0)):
            self._violate("repeated_generations", f"runs after generation {last}")
        world.generations[self.id] = self.generation

    def _violate(self, kind, what):
        self._world.violations.append((kind, f"generation {self.generation} of {self.id} {what}"))
