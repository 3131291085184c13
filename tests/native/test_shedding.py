"""A host that runs out of storage or memory, with the real lifecycle and stand-ins for its VMs."""

import asyncio
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control, layout
from fleetspec.scheduler.controllers import pressure
from fleetspec.scheduler.lifecycle import activity, capacity, capture, displacement, sleep, wake
from fleetspec.scheduler.lifecycle.callers import Callers
from fleetspec.scheduler.snapshots.vault import Payloads, Vault
from fleetspec.scheduler.state.rows import Notice
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.vm.vmm import Firecracker
from tests.native.bare_scheduler import Scheduler, install
from tests.support import specs

MIB, GIB = 2**20, 2**30
RESERVE, MEMORY, TOTAL_MEMORY = 8 * GIB, GIB, 10 * GIB
NAMES = A, B, C = [f"sales/clerk/{number}" for number in (1, 2, 3)]


def seal_nothing(vault, snapshot, *_):
    vault.path(snapshot).mkdir(parents=True)
    return Payloads({}, 0)


class Machine:
    """Three awake, busy guests. A test sets the free storage and what each guest has resident."""

    def __init__(self, directory, monkeypatch):
        self.free, self.other_memory = 100 * GIB, 0
        self.resident = dict.fromkeys(NAMES, 100 * MIB)
        self.instances = {}
        monkeypatch.setattr(Firecracker, "memory", lambda _: self._memory())
        monkeypatch.setattr(wake, "_start", self._start)
        monkeypatch.setattr(capture, "capture", self._capture)
        monkeypatch.setattr(capture, "go_on", mock.AsyncMock())
        monkeypatch.setattr(Vault, "seal_memory", seal_nothing)
        monkeypatch.setattr(sleep, "end_keeping_spare", mock.AsyncMock())
        monkeypatch.setattr(sleep, "hash_disk", mock.AsyncMock())
        monkeypatch.setattr(pressure, "_DRAIN_SECONDS", 0)
        monkeypatch.setattr(activity, "seconds_under_pressure", lambda *_: 0)
        monkeypatch.setattr(displacement, "REST_SECONDS", 3600)
        agents = {"clerk": {"count": 3, "memory": "1GiB", "suspend": "on"}}
        hosts = {"alpha": specs.host("alpha", storage={"reserve": "8GiB"})}
        document = specs.document(agents, hosts, suspend_policies={"on": {"idle_after": "never"}})
        install(directory, specs.desired(document)["alpha"], {"SALES_KEY": os.urandom(32).hex()})
        config = json.loads((directory / layout.HOST_FILE).read_text())
        config["storage"] = str(directory / "storage")
        (directory / layout.HOST_FILE).write_text(json.dumps(config))
        self.directory = directory
        self._begin()
        for name in NAMES:
            self.scheduler.start(name)
            self.scheduler.on(name, lambda host, it: it.commit(quarantined=False))
            self.wake(name)

    def _begin(self):
        self.scheduler = Scheduler(self.directory)
        self.host = self.scheduler.host
        self.host.storage.free_and_total = lambda: (self.free, 100 * GIB)
        self.host.storage.reflinks = False
        self.host.alerts.send = mock.AsyncMock()
        self.shedder = pressure.Shedder(self.host)

    def restart(self):
        self.scheduler.close()
        self._begin()

    def _memory(self):
        used = self.other_memory + sum(self.resident[name] for name in self.awake)
        return TOTAL_MEMORY - used, TOTAL_MEMORY

    async def _start(self, host, instance, **_):
        name = instance.row.name
        run = mock.MagicMock(booted=True, coherent=True, held=False, outdated=False, last_busy=0)
        run.open_requests, run.callers = 0, Callers(mock.Mock())
        run.pages.template.memory = MEMORY
        run.vm.process.pid = os.getpid()
        run.vm.process.private_bytes = lambda: self.resident[name]
        run.vm.process.ended.done.return_value = False
        run.vm.link.call = mock.AsyncMock(return_value=SimpleNamespace(status=0))
        generation = instance.row.generation + 1
        await instance.commit(state="awake", sleep=None, interrupted=False, generation=generation)
        instance.run, self.instances[name] = run, instance

    async def _capture(self, host, instance, run, **_):
        return capture.Capture(mock.Mock(), 0, {"consistency": "crash", "template": None})

    @property
    def awake(self):
        return sorted(name for name, instance in self.instances.items() if instance.run)

    def wake(self, name):
        async def request():
            async with self.host.lease(await self.host.registry.find(name)):
                pass

        self.scheduler.do(request())

    def write(self, name, size=2 * MIB):
        with self.instances[name].disk.open("ab") as disk:
            disk.write(os.urandom(size))
            os.fsync(disk)

    def look(self):
        """One round of everything that the scheduler repeats. Gives who is awake afterwards."""

        async def steps():
            await asyncio.gather(*await self.shedder.relieve_storage(), return_exceptions=True)
            await self.shedder.relieve_memory()
            await self.shedder.bring_back()

        self.scheduler.do(steps())
        return self.awake

    def fill_disk(self, *names):
        self.free = RESERVE - 1
        self.look()
        self.free = RESERVE // 2 - 1
        for name in names:
            self.write(name)
        return self.look()

    def assert_refuses(self, name, words):
        with pytest.raises(RefusedError, match=words) as refusal:
            self.wake(name)
        assert refusal.value.code == "unavailable"  # The ingress answers 503.


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    yield machine
    machine.scheduler.close()


def test_only_growing_guests_sleep_and_only_below_half_the_reserve(machine):
    machine.free = RESERVE // 2
    machine.look()
    machine.write(C)
    assert machine.look() == NAMES
    assert machine.fill_disk(A, B) == [C]
    for _ in range(4):  # Slow growth adds up.
        machine.write(C, pressure.GROWTH_BYTES // 3)
        machine.look()
    assert machine.awake == []


def test_a_guest_that_filled_the_disk_is_refused_until_the_whole_reserve_is_free(machine):
    machine.fill_disk(A, B, C)
    machine.restart()
    for machine.free in (RESERVE // 2 - 1, RESERVE - 1):
        assert machine.look() == []
        machine.assert_refuses(A, "free some space")
    assert any("out of storage: 3" in p for p in machine.scheduler.call(control.STATUS).problems)
    machine.free = RESERVE
    assert machine.look() == NAMES
    assert not any("out of storage" in p for p in machine.scheduler.call(control.STATUS).problems)


def test_another_sleeper_wakes_while_its_memory_could_be_saved_again(machine):
    machine.scheduler.call(control.SLEEP, instance=C)
    machine.free = MEMORY - 1
    machine.assert_refuses(C, "free some space")
    machine.free = MEMORY
    assert machine.look() == [A, B]
    machine.wake(C)
    assert machine.awake == NAMES


def test_an_operator_can_enter_or_erase_a_displaced_guest(machine):
    machine.fill_disk(A, B)
    assert machine.scheduler.call(control.EXEC, instance=A, command=("true",)).status == 0
    assert machine.look() == [A, C]
    assert machine.scheduler.call(control.ERASURE, instance=B).unreached == ()

    entered = machine.instances[A]
    entered.inspectors = 1  # An `exec` is open, until the VM ends.
    entered.run.vm.process.kill = lambda: setattr(entered, "inspectors", 0)
    machine.write(A)
    assert machine.look() == [A, C]
    machine.free = RESERVE // 4 - 1
    assert machine.look() == [C]


def test_overwriting_counts_as_growth_where_blocks_may_be_shared(machine):
    machine.host.storage.reflinks = True
    machine.free = RESERVE // 2 - 1
    with mock.patch.object(pressure, "Path") as counters:
        counters().read_text.return_value = "write_bytes: 0\ncancelled_write_bytes: 0\n"
        assert machine.look() == NAMES
        counters().read_text.return_value = f"write_bytes: {2 * MIB}\ncancelled_write_bytes: 0\n"
        assert machine.look() == []


def test_the_largest_guest_sleeps_when_memory_runs_out_and_everyone_is_told(machine):
    machine.resident |= {A: 300 * MIB, B: 900 * MIB}
    machine.instances[B].run.callers.open = 2
    machine.other_memory = TOTAL_MEMORY - 1300 * MIB - TOTAL_MEMORY // 20
    assert machine.look() == NAMES
    machine.other_memory += 1
    assert machine.look() == [A, C]

    notice = machine.scheduler.call(control.INSTANCE, instance=B).notice
    assert "ran out of memory" in notice and "2 open requests" in notice
    row = machine.instances[B].row
    assert row.notice.generation == row.generation + 1  # Its next callers get the notice.
    (alert,) = machine.host.alerts.send.call_args_list
    assert {"agent displaced", notice} <= {a for a in alert.args if isinstance(a, str)}


def test_displaced_guests_return_only_when_they_cannot_displace_each_other(machine, monkeypatch):
    monkeypatch.setattr(capacity, "PATIENCE_SECONDS", -1)
    machine.resident |= {A: MEMORY, B: MEMORY - 1}
    machine.other_memory = 9 * GIB
    assert machine.look() == [C]

    machine.resident |= {A: 10 * MIB, B: 10 * MIB}  # A woken guest takes its pages gradually.
    machine.other_memory = 7 * GIB
    assert machine.look() == [C]
    machine.assert_refuses(A, "ran out of memory")
    monkeypatch.setattr(displacement, "REST_SECONDS", 0)
    assert machine.look() == [A, C]
    machine.assert_refuses(B, "short of memory")
    machine.other_memory = 6 * GIB
    assert machine.look() == NAMES


def test_a_guest_that_cannot_be_saved_stays_and_the_next_one_sleeps(machine, monkeypatch):
    async def fail_for_a(host, instance, run, **_):
        if instance.row.name == A:
            raise OperationError("failed", "its guest does not freeze")
        return await machine._capture(host, instance, run)

    monkeypatch.setattr(capture, "capture", fail_for_a)
    machine.resident |= {A: MEMORY, B: 900 * MIB}
    machine.other_memory = 8 * GIB
    assert machine.look() == [A, C]
    assert "cannot sleep" in machine.scheduler.call(control.INSTANCE, instance=A).problem


def test_a_displacement_keeps_a_notice_that_no_caller_has_had(machine):
    def lose_memory(host, instance):
        return host.note(instance, notice=Notice.now("memory was lost", instance.row.generation))

    machine.scheduler.on(A, lose_memory)
    machine.fill_disk(A)
    notice = machine.scheduler.call(control.INSTANCE, instance=A).notice
    assert notice.startswith("memory was lost; the host ran out of storage")
