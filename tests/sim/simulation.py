"""A simulated fleet, which a test drives with ordinary blocking calls.

    with Simulation(specs.document()) as sim:
        sim.write("sales/clerk", "a fact")
        sim.crash_at("sleep.sealed")
        sim.begin_call(control.SLEEP, instance="sales/clerk").wait()
        assert sim.request("sales/clerk").memory == {"a fact"}

Time passes only inside such calls and in `advance`. The methods of `SimulatedHost` act on the first
host when they are called on the simulation. Only one simulation can be open in a process.
"""

import contextlib
import errno
import fcntl
import gc
import os
import shutil
import traceback

from fleetspec.contract import control, layout
from tests.sim import bucket, releases, system
from tests.sim.guest import Behaviour
from tests.sim.host import SimulatedHost
from tests.sim.kernel import EPOCH, Kernel
from tests.sim.machine import World


class Failpoint:
    """A fault that is set to happen once."""

    def __init__(self, kernel, names, action, skip):
        self._kernel, self.names, self.action, self.skip = kernel, names, action, skip
        self.reached = None  # The name at which it happened.
        self.resumed = kernel.loop.create_future()

    def wait(self, seconds=600):
        assert self._kernel.run(seconds, lambda: self.reached), f"nothing reached {self.names}"

    def resume(self):
        """End a pause."""
        if not self.resumed.done():
            self.resumed.set_result(None)


class Simulation:
    def __init__(self, spec, seed=0, secrets=None):
        """`secrets` gives the values of the spec's `{env: NAME}` secrets."""
        self.spec, self.secrets, self._seed = spec, dict(secrets or {}), seed
        self.kernel = Kernel(seed)
        self.guests = Behaviour()
        self.world = World(self.kernel, self.guests)
        self.hosts = {}
        self.store = bucket.Store(lambda: EPOCH + self.kernel.now)
        self.partitions = set()  # The pairs of hosts that cannot reach each other.
        self.alerts = []  # The bodies that the webhook received.
        self.journal = []  # The schedulers' log and the simulator's own, with the time of each.
        self.remains = []  # Crashed schedulers, kept so that no finalizer of theirs runs.
        self.reached = []  # The names of the failpoints that were passed, in order.
        self._failpoints = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        rendered = releases.render(self.spec, self.secrets)
        self._stack.enter_context(system.simulated(self, self._seed))
        self._stack.callback(self._close)
        self.switch_releases(*rendered)
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def host(self):
        return next(iter(self.hosts.values()))

    @property
    def running_host(self):
        running = self.kernel.running
        return next(host for host in self.hosts.values() if host.clock is running.clock)

    def __getattr__(self, name):
        if not callable(getattr(SimulatedHost, name, None)):
            raise AttributeError(name)
        return getattr(self.host, name)

    def advance(self, seconds):
        self.kernel.run(seconds)

    def after(self, seconds, action):
        self.kernel.loop.call_later(seconds, action)

    def apply(self, spec):
        """Switch every host to a new spec. To move instances, use moves.py."""
        for reload in self.begin_apply(spec):
            reload.result()

    def begin_apply(self, spec):
        self.spec = spec
        return self.begin_reloads(*releases.render(spec, self.secrets))

    def begin_reloads(self, directories, images):
        self.switch_releases(directories, images)
        return [self.hosts[name].begin_call(control.RELOAD) for name in directories]

    def switch_releases(self, directories, images):
        for name, directory in directories.items():
            if name not in self.hosts:
                self.hosts[name] = SimulatedHost(self, name)
                self.hosts[name].start()
            self.hosts[name].switch_release(directory, images)

    @contextlib.contextmanager
    def operator(self):
        """Hold the hosts' lock as `fleetspec apply` does. A move needs it."""
        with open(layout.APPLY_LOCK, "w", buffering=1) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(os.urandom(8).hex(), file=lock)
            yield

    def collect_garbage(self):
        """Python's collector runs only when this is called, which keeps a replay exact."""
        gc.collect()

    def at(self, names, action, skip=0):
        """Call `action(host)` at a failpoint, or at any of several, after `skip` passes."""
        names = (names,) if isinstance(names, str) else names
        self._failpoints.append(Failpoint(self.kernel, names, action, skip))
        return self._failpoints[-1]

    def fail_at(self, names, skip=0):
        def fail(_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        return self.at(names, fail, skip)

    def crash_at(self, names, skip=0):
        return self.at(names, SimulatedHost.crash, skip)

    def pause_at(self, names, skip=0):
        """The operation's next blocking call lasts until `resume`, while all else goes on."""
        failpoint = self.at(names, lambda host: host.loop.stall(failpoint.resumed), skip)
        return failpoint

    def clear_failpoints(self):
        self._failpoints.clear()

    def reach(self, name):
        self.reached.append(name)
        for failpoint in [each for each in self._failpoints if name in each.names]:
            failpoint.skip -= 1
            if failpoint.skip < 0:
                self._failpoints.remove(failpoint)
                failpoint.reached = name
                self.note(f"a fault happens at {name}")
                failpoint.action(self.running_host)

    def note(self, text):
        self.journal.append(f"{self.kernel.now:9.3f} {text}")

    def violations(self):
        """Return the broken rules that the VMs saw, and the exceptions that nothing expected."""
        errors = ("".join(traceback.format_exception(error)) for error in self.kernel.errors)
        return [*self.world.violations, *(("unexpected_errors", text) for text in errors)]

    def _close(self):
        found = list(self.journal), list(self.kernel.errors), list(self.world.violations)
        self.clear_failpoints()
        self.kernel.close()
        self.journal, self.kernel.errors, self.world.violations = found
        for machine in list(self.world.machines):
            machine.die()
        for host in self.hosts.values():
            host.close_databases()
        shutil.rmtree(releases.workspace())
