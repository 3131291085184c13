"""One simulated host: its storage, its hardware, and the scheduler that systemd keeps running."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import time
from dataclasses import dataclass

from fleetspec.contract import control
from tests.sim import internals, releases
from tests.sim.kernel import Clock
from tests.sim.machine import Hardware
from tests.sim.operation import Disconnected, Operation
from tests.sim.vmm import PLATFORM, FakeVmm

RESTART_SECONDS = 1
_REPLY_SECONDS = 60


@dataclass(frozen=True)
class Reply:
    """The fake agent's answer to a request."""

    instance_id: str
    generation: int
    image: str
    memory: set  # The facts that its process remembers.
    disk: list  # The facts on its disk, oldest first.
    notice: str | None  # What the scheduler tells the caller.


class SimulatedHost:
    def __init__(self, simulation, name):
        self._simulation, self._kernel, self.name = simulation, simulation.kernel, name
        self.storage = releases.storage_of(name)
        self.current = self.storage.with_name("current")
        self.hardware = Hardware(simulation.world)
        self.platform = PLATFORM  # A change takes effect when the scheduler next starts.
        self.clock, self.boots = Clock(), 0
        self.bucket_fault = None  # one of `bucket.FAULTS`
        self.commits_fail = False
        self.programs_fail = False  # The scheduler cannot start the program that empties the trash.
        self.write_hooks = []  # Each gets the database's file name and the SQL, before a write.
        self.connections = []
        self.loop = self.scheduler = self._crashed = None
        self._operations = []

    def request(self, instance):
        return self.begin_request(instance).result()

    def write(self, instance, fact):
        """Make the agent remember a fact, in its memory and on its disk."""
        return self.begin_request(instance, fact).result()

    def call(self, call, **fields):
        """Make a control call, as in `call(control.SLEEP, instance=name)`."""
        return self.begin_call(call, **fields).result()

    def begin_request(self, instance, fact=None, seconds=0.0):
        """The agent works for `seconds` before it writes the fact and answers."""
        label = f"write {fact} to {instance}" if fact else f"request to {instance}"
        return self.begin(label, lambda scheduler: _request(scheduler, instance, fact, seconds))

    def begin_call(self, call, request=None, **fields):
        request = request or call.request(**fields)
        label = " ".join([call.name, *map(str, fields.values())])
        return self.begin(label, lambda scheduler: getattr(scheduler.calls, call.name)(request))

    def begin(self, label, work):
        """As with socket activation, an operation waits for a scheduler that is starting."""
        operation = Operation(self._kernel, label, work)
        self._simulation.note(f"{self.name} begins: {label}")
        self._operations = [*(each for each in self._operations if not each.done), operation]
        if self.scheduler:
            operation.start(self.loop, self.scheduler)
        return operation

    def info(self, instance):
        return self.call(control.INSTANCE, instance=instance)

    def events(self, action=None, instance=None):
        return self.call(control.AUDIT, action=action, instance=instance, limit=10_000)

    def machine(self, instance):
        """Return the instance's live VM, or None."""
        wanted = self.info(instance).id
        return next((each for each in self.hardware.machines if each.id == wanted), None)

    def stored_row(self, instance_id):
        """Return what the database holds of an instance, or None."""
        with contextlib.closing(sqlite3.Connection(self.storage / "state.db")) as database:
            rows = database.execute("SELECT row FROM instances WHERE id = ?", (instance_id,))
            return next((json.loads(row) for (row,) in rows), None)

    def crash(self, seconds=RESTART_SECONDS):
        """Kill the scheduler. Its VMs live on, and the next one starts after `seconds`."""
        if loop := self.loop:
            self._simulation.note(f"the scheduler of {self.name} crashes")
            if self.scheduler:
                for operation in self._operations:
                    operation.end(error=Disconnected("the scheduler crashed"))
            self._simulation.remains.append(self.scheduler)
            self._crashed = self.scheduler or self._crashed
            self.loop = self.scheduler = None
            self.close_databases()
            self._kernel.loop.call_later(seconds, self.start)
            self._kernel.kill(loop)

    def pause(self, seconds):
        """Stop the scheduler's process for a while. Its VMs and its clocks go on."""
        if self.loop:
            self.loop.paused_until = self._kernel.now + seconds

    def serves(self, unit):
        """Whether it would admit a request. A dead scheduler's ingress ends those under way."""
        scheduler = self.scheduler or self._crashed
        if scheduler is None:
            return False
        registry = scheduler.manager.registry
        in_time = self.clock.at(self._kernel.now) < registry.deadline
        return in_time and registry.standing == "member" and registry.owns(unit)

    def reboot(self, seconds=RESTART_SECONDS):
        """Lose the scheduler and every VM at once. Files keep all that was written to them."""
        self.boots += 1
        for machine in list(self.hardware.machines):
            machine.die()
        self.crash(seconds)
        self._crashed = None

    def switch_release(self, directory, images):
        releases.push_artifacts(self.storage, images)
        self.current.unlink(missing_ok=True)
        self.current.symlink_to(directory)

    def start(self):
        self.loop = self._kernel.new_loop()
        self.loop.clock = self.clock
        self.loop.create_task(self._serve())

    def close_databases(self):
        while self.connections:
            self.connections.pop().close()

    def before_write(self, database, sql):
        for hook in list(self.write_hooks):
            hook(database, sql)
        if self.commits_fail or self.hardware.free_storage <= 0:
            raise sqlite3.OperationalError("database or disk is full")

    def empty_trash(self, trash):
        if self.programs_fail:
            raise BlockingIOError(11, "Resource temporarily unavailable")
        for path in trash.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    async def _ask_peer(self, name, question):
        """A question or an answer that is lost leaves the caller waiting."""
        peer, loop = self._simulation.hosts[name], asyncio.get_running_loop()
        pair, answer = frozenset((self.name, name)), loop.create_future()

        async def ask(scheduler):
            await asyncio.get_running_loop().blocking_call()
            given = await scheduler.calls.answer_peer(question)
            if pair not in self._simulation.partitions:
                loop.call_later(
                    self._kernel.latency(), lambda: answer.done() or answer.set_result(given)
                )

        if peer.scheduler and pair not in self._simulation.partitions:
            Operation(self._kernel, "a peer's question", ask).start(peer.loop, peer.scheduler)
        return await answer

    async def _serve(self):
        def vmm(storage):
            return FakeVmm(self.hardware, storage, self.platform)

        try:
            scheduler = internals.Scheduler(self.current, "simulated", vmm)
            scheduler.manager.hooks.ask_peer = self._ask_peer
            await scheduler.start()
        except Exception as error:
            self._simulation.note(f"the scheduler of {self.name} did not start: {error}")
            if not isinstance(error, internals.Refused | OSError):
                self._kernel.errors.append(error)
            if not asyncio.get_running_loop().closing:
                self.crash()
        else:
            self.scheduler = scheduler
            for operation in self._operations:
                operation.start(self.loop, scheduler)


async def _request(scheduler, instance, fact, seconds):
    async with internals.lease(scheduler, instance) as (process, notice):
        machine, guest = process.machine, process.machine.guest
        await asyncio.sleep(seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_SECONDS):
                await machine.until(lambda: machine.answers and guest.serves)
        if not (machine.answers and guest.serves):
            raise Disconnected("the agent did not answer")
        if fact and guest.has_log:
            await machine.append(fact)
        if time.monotonic() >= scheduler.manager.registry.deadline:
            raise Disconnected("the ingress cut the request")
        if fact:
            guest.remember(fact)
        facts = guest.facts_in_memory(), guest.facts_on_disk()
        reply = Reply(machine.id, guest.state["generation"], guest.image, *facts, notice)
        await asyncio.get_running_loop().blocking_call()
        return reply
