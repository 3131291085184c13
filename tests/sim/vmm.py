"""The fake `Vmm`: one scheduler's handles on the fake VMs. vmm_contract.py keeps it honest."""

import asyncio
import contextlib
import os

import msgspec

from fleetspec.contract import layout
from fleetspec.contract.manifest import Platform
from tests.sim.guest import PAGE, PAGES, GuestError
from tests.sim.internals import RAM, CpuTime, Refused, Traffic, files
from tests.sim.machine import Machine
from tests.sim.operation import Disconnected

PLATFORM = Platform(architecture="x86_64", cpu="Simulated (6-1-1)", kernel="6.1.0")


def _blocking_call():
    return asyncio.get_running_loop().blocking_call()


class FakeVmm:
    def __init__(self, hardware, storage, platform=PLATFORM):
        self._hardware, self._storage = hardware, storage
        self.platform = platform
        self._has_spare = False

    def jail(self, instance_id):
        return Jail(self._hardware, self._storage, instance_id)

    def jails(self):
        return {*os.listdir(self._storage.jails), *(each.id for each in self._hardware.machines)}

    async def launch(self, jail, launch, version, generation):
        await _blocking_call()
        (jail.root / RAM).mkdir()
        machine = Machine(self._hardware, jail.id, jail.root, launch.inputs, generation)
        machine.uid = launch.uid
        if launch.may_change_uid and not (launch.namespace or launch.config_file):
            machine.uid = layout.SPARE_UIDS[0] if self._has_spare else launch.uid
            self._has_spare = False
        if launch.config_file:
            machine.boot()
        vm = Vm(jail, machine, generation)
        await _blocking_call()
        return vm

    def adopt(self, jail, version, generation):
        return next((Vm(jail, machine, generation) for machine in jail.machines()), None)

    def namespace(self, vm):
        return Namespace(vm.machine)

    def egress(self, namespace, ticket):
        return Egress(namespace.machine)

    async def prepare(self, firecracker, config, rules):
        await _blocking_call()
        self._has_spare = True

    async def close(self):
        self._has_spare = False

    def format_disk(self, disk):
        """A disk of zeros is the fake guest's empty file system."""
        self._hardware.require_storage()

    def memory(self):
        total = self._hardware.total_memory
        return max(0, total - self._hardware.used_memory()), total


class Jail:
    def __init__(self, hardware, storage, instance_id):
        self._hardware, self._storage, self.id = hardware, storage, instance_id
        self.directory = storage.jails / instance_id
        self.root = self.directory / "root"
        self.gateway_socket = self.root / f"{layout.VSOCK}_{layout.GATEWAY_PORT}"
        self.machine = None  # The one whose console this handle has opened.

    def machines(self):
        return [machine for machine in self._hardware.machines if machine.id == self.id]

    async def make_fresh(self):
        await self.remove()
        self._hardware.require_storage()
        self.root.mkdir(parents=True)

    async def remove(self):
        for machine in self.machines():
            machine.die()
            await _blocking_call()
        self._storage.discard(self.directory)

    def favoured(self):
        return contextlib.nullcontext()

    def cpu_time(self):
        hardware, now = self._hardware, self._hardware.world.kernel.now
        return CpuTime(hardware.used_share * now, hardware.starved_share * now)

    def creating_vm(self):
        return contextlib.nullcontext()

    async def limit_memory(self, limit):
        await _blocking_call()

    def last_words(self, length=600):
        return (self.machine and self.machine.console[-length:]) or "it printed nothing"

    def why_ended(self):
        if "Kernel panic" in self.last_words():
            return "its guest's kernel panicked"
        return "Firecracker exited or was killed"


class Vm:
    def __init__(self, jail, machine, generation):
        self.jail, self.machine, self.uid = jail, machine, machine.uid
        jail.machine = machine
        self.process = Process(machine)
        self.link = Link(jail, machine, generation)
        self.api = Api(machine)
        self.process.ended.add_done_callback(lambda _: self.link.close())

    async def end(self):
        self.process.kill()
        await asyncio.wait([self.process.ended])
        await self.jail.remove()


class Process:
    def __init__(self, machine):
        self.machine = machine
        self.pid, self.ram = machine.pid, machine.root / RAM
        self.memory = GuestMemory(machine)
        self.ended = asyncio.create_task(self._await_end())

    def kill(self):
        self.machine.die()

    def private_bytes(self):
        return self._living().private_bytes

    def written_bytes(self):
        return self._living().written_bytes

    def _living(self):
        if self.ended.done():
            raise FileNotFoundError(f"/proc/{self.pid}")
        return self.machine

    async def _await_end(self):
        await self.machine.until(lambda: False)
        await _blocking_call()


class GuestMemory:
    def __init__(self, machine):
        self._machine = machine

    def regions(self):
        return [(2**30, (0, PAGES * PAGE))]

    def touched(self, regions):
        return [extent for _, extent in regions]

    def freed(self, regions):
        numbers = self._machine.memory.freed if regions else ()
        return files.merged((number * PAGE, (number + 1) * PAGE) for number in numbers)


class Api:
    """A request takes effect once it is sent, even if its sender does not wait for the answer."""

    def __init__(self, machine):
        self._machine = machine

    async def load(self):
        await self._request("load", self._machine.load, allowed=self._machine.guest is None)

    async def pause(self):
        await self._request("pause", self._machine.pause, allowed=self._machine.guest)

    async def resume(self):
        await self._request("resume", self._machine.resume, allowed=self._machine.guest)

    resume_if_paused = resume

    async def limit(self, limits):
        await self._request("limit", lambda: setattr(self._machine, "limits", limits))

    async def snapshot(self, directory=".", *, diff):
        machine = self._machine
        allowed = machine.guest and machine.paused
        await self._request("snapshot", lambda: machine.snapshot(directory, diff=diff), allowed)

    async def _request(self, name, action, allowed=True):
        failure = None if allowed else "the VM is not in the state for that"
        if self._machine.alive and allowed:
            try:
                action()
            except (OSError, ValueError) as error:
                failure = str(error)
        await _blocking_call()
        if not self._machine.alive:
            raise Refused("failed", f"Firecracker ended during {name}")
        if failure:
            raise Refused("failed", f"Firecracker refused {name}: {failure}")


class Link:
    def __init__(self, jail, machine, generation):
        self._jail, self._machine, self._generation = jail, machine, generation
        self._closed = False
        self.on_attention = lambda: None
        self.on_log_request = lambda _: None
        loop = asyncio.get_running_loop()
        machine.on_attention = lambda: loop.call_soon(lambda: self._closed or self.on_attention())
        machine.on_log_request = lambda request: self._closed or self.on_log_request(request)

    async def connected(self):
        await self._machine.until(lambda: self._closed or self._machine.answers)

    async def call(self, call, args, timeout, call_id=""):
        machine, reply = self._machine, None
        try:
            async with asyncio.timeout(timeout):
                await self.connected()
                if machine.alive and not self._closed:
                    reply = machine.guest.answer(call.name, self._generation, args, call_id)
                    machine.announce()
                if reply and call.name == "release" and not reply.failure:
                    reply = msgspec.structs.replace(reply, failure=await machine.replay())
        except Disconnected:
            reply = None
        except TimeoutError:
            message = f"the guest did not answer `{call.name}` in {timeout:.0f} s"
            raise Refused("unavailable", message) from None
        except GuestError as error:
            raise Refused("failed", f"`{call.name}` failed in the guest: {error}") from None
        await _blocking_call()
        if reply is None or self._closed:
            message = f"the VM ended during `{call.name}`: {self._jail.why_ended()}"
            raise Refused("unavailable", message)
        return reply

    def disconnect(self):
        """The guest connects again at once, and pending calls are repeated, so nothing changes."""

    def close(self):
        self._closed = True
        self._machine.announce()


class Namespace:
    cookie = 1

    def __init__(self, machine):
        self.machine = machine

    def close(self):
        """It holds no descriptor."""


class Egress:
    """Records what the guest may reach. The fake guest opens no connections."""

    def __init__(self, machine):
        self._machine, self._closed = machine, False
        self.relayed, self.traffic = set(), Traffic()

    def allow(self, name, destinations, *_):
        if not self._closed:
            self._machine.destinations = tuple(destinations)

    def flows(self):
        return []

    def hang_up(self):
        self._machine.destinations = None

    def close(self):
        self._closed = True
        self.hang_up()
