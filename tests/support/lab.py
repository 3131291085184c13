"""A running lab, driven as an operator would drive it."""

import contextlib
import copy
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import testinfra
from ruamel.yaml import YAML

from fleetspec import lab as labs
from fleetspec.contract import layout
from fleetspec.lab import access, state
from tests.support import command

REUSE = "FLEETSPEC_TEST_LAB"
REUSED_PROGRAM = "FLEETSPEC_TEST_COMMAND"
ONE_HOST = "FLEETSPEC_TEST_HOST"
AGENTS = Path(__file__).with_name("lab_agents")

# The artifacts, the templates and their digests are caches, and take minutes to make again.
_RESET = f"""
set -e
systemctl stop {layout.SOCKET_UNIT} {layout.SCHEDULER_UNIT} {layout.INGRESS_UNIT} 2>&- || true
rm -rf {layout.CONFIG_ROOT} /run/systemd/system/fleetspec-*.d /run/fault
if [ -n "$(find /etc/systemd/system -name 'fleetspec-*' -print -delete)" ]; then
    systemctl daemon-reload
    echo 1 > /sys/fs/cgroup/{layout.VMS_CGROUP}/cgroup.kill || true
    systemctl stop 'fleetspec-*'
fi
find {layout.DEFAULT_STORAGE} -mindepth 1 -maxdepth 1 \\
    ! -name artifacts ! -name templates ! -name 'digests.*' -exec rm -rf {{}} +
"""


class Lab:
    def __init__(self, directory, program=command.PROGRAM):
        self.directory = Path(directory).resolve()
        self.origin = self.directory
        self.program = program
        self.record = state.load(self.directory)
        self.hosts = [host.name for host in self.record.hosts]
        self.ssh_config = self.record.home / access.CONFIG

    @classmethod
    @contextlib.contextmanager
    def new(cls, directory, *, kind="vm", hosts=1, distro="debian-13", program=command.PROGRAM):
        """Start a lab, and remove it after the block."""
        try:
            options = ("--kind", kind, "--hosts", hosts, "--distro", distro)
            command.fleetspec("lab", "up", directory, *options, timeout=1200, program=program)
            yield cls(directory, program)
        finally:
            command.fleetspec("lab", "down", directory, program=program)

    @classmethod
    @contextlib.contextmanager
    def running(cls, directory, *, kind="vm", hosts=1, distro="debian-13", program=command.PROGRAM):
        """Use the lab that FLEETSPEC_TEST_LAB names and leave it up, or else use a new one."""
        if not os.environ.get(REUSE):
            with cls.new(directory, kind=kind, hosts=hosts, distro=distro, program=program) as lab:
                yield lab
            return
        lab = cls(os.environ[REUSE], os.environ.get(REUSED_PROGRAM, program))
        assert (lab.record.kind, lab.record.distro) == (kind, distro), f"{REUSE} does not fit"
        assert len(lab.hosts) >= hosts, f"{REUSE} has fewer than {hosts} hosts"
        yield lab.only(os.environ[ONE_HOST]) if os.environ.get(ONE_HOST) else lab

    @property
    def fleet_file(self):
        return self.directory / "fleet.yaml"

    def only(self, *hosts, reset=False):
        """Return a copy of the lab's first fleet that has just these hosts.

        With `reset`, the hosts forget every fleet that they served, and the copy is a new one.
        """
        part = copy.copy(self)
        part.directory, part.hosts = self.record.home / "-".join(["fleet", *hosts]), list(hosts)
        if reset:
            shutil.rmtree(part.directory, ignore_errors=True)
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._reset, hosts))
        if not part.directory.exists():
            no_lock = shutil.ignore_patterns("fleet.lock")
            shutil.copytree(self.origin, part.directory, symlinks=True, ignore=no_lock)
            with part.edit() as fleet:
                fleet["hosts"] = {host: fleet["hosts"][host] for host in hosts}
        return part

    def _reset(self, host):
        self.power_on(host)  # A test may have cut its power. This also corrects its clock.
        self.ssh(host, _RESET)

    def copy_agent(self, name, *packages, **settings):
        """Copy a program from `lab_agents` into the fleet, and return an image that runs it."""
        no_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(AGENTS / name, self.directory / name, ignore=no_caches, dirs_exist_ok=True)
        debian = {"packages": ["python3", *packages], "copy": {f"./{name}": "/app"}}
        return {"debian": debian, "command": ["python3", "/app/agent.py"], **settings}

    def start(self, *args, env=None):
        """Start a fleetspec command on this lab's fleet, and return its Popen."""
        env = {"FLEETSPEC_FLEET": str(self.directory), **(env or {})}
        return command.start(*args, cwd=self.directory, env=env, program=self.program)

    def run(self, *args, env=None, input=None, timeout=900, check=True):
        return command.finish(self.start(*args, env=env), input=input, timeout=timeout, check=check)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def ssh(self, host, line, *, input=None, timeout=120, check=True):
        """Run a shell line as root. It skips `lab ssh`, whose start-up would add up."""
        access.require_alive(self.record, host)
        program, *args = access.ssh_command(self.record, host, [line])
        return command.fleetspec(*args, program=program, input=input, timeout=timeout, check=check)

    def testinfra(self, host):
        return testinfra.get_host(f"ssh://{host}", ssh_config=str(self.ssh_config), timeout=45)

    @contextlib.contextmanager
    def edit(self):
        """The fleet as a mapping, written back after the block."""
        yaml = YAML()
        yaml.preserve_quotes = True
        yaml.width = 4096
        yaml.representer.ignore_aliases = lambda data: True
        fleet = yaml.load(self.fleet_file)
        yield fleet
        yaml.dump(fleet, self.fleet_file)

    @contextlib.contextmanager
    def restoring_fleet(self):
        """Put the fleet and its lock file back after the block. Hosts stay as they are."""
        paths = (self.fleet_file, self.directory / "fleet.lock")
        before = {path: path.read_bytes() for path in paths if path.exists()}
        try:
            yield
        finally:
            for path in paths:
                if path in before:
                    path.write_bytes(before[path])
                else:
                    path.unlink(missing_ok=True)

    def cut_power(self, host):
        labs.cut_power(self.origin, host)

    def power_on(self, host):
        labs.power_on(self.origin, host)

    def set_clock(self, host):
        labs.set_clock(self.origin, host)
