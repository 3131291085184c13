"""A running lab, driven as an operator would drive it."""

import contextlib
import copy
import json
import os
import shutil
from pathlib import Path

import testinfra
from ruamel.yaml import YAML

from fleetspec import lab as labs
from fleetspec.lab import access, state
from tests.support import command

REUSE = "FLEETSPEC_TEST_LAB"
ONE_HOST = "FLEETSPEC_TEST_HOST"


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
    def running(cls, directory, *, kind="vm", hosts=1, distro="debian-13", program=command.PROGRAM):
        """A new lab, removed afterwards. With FLEETSPEC_TEST_LAB=DIR, that one, left up."""
        if os.environ.get(REUSE):
            lab = cls(os.environ[REUSE])
            assert (lab.record.kind, lab.record.distro) == (kind, distro), f"{REUSE} does not fit"
            assert len(lab.hosts) >= hosts, f"{REUSE} has fewer than {hosts} hosts"
            host = os.environ.get(ONE_HOST)
            yield lab.only(host, f"{lab.directory}-{host}") if host else lab
            return
        try:
            options = ("--kind", kind, "--hosts", hosts, "--distro", distro)
            command.fleetspec("lab", "up", directory, *options, timeout=1200, program=program)
            yield cls(directory, program)
        finally:
            command.fleetspec("lab", "down", directory, program=program)

    @property
    def fleet_file(self):
        return self.directory / "fleet.yaml"

    def only(self, host, directory):
        """The same lab through a fleet of its own, which has just this host."""
        part = copy.copy(self)
        part.directory, part.hosts = Path(directory), [host]
        (part.directory / state.RUN_LINK).unlink(missing_ok=True)
        shutil.copytree(self.directory, directory, symlinks=True, dirs_exist_ok=True)
        with part.edit() as fleet:
            fleet["hosts"] = {host: fleet["hosts"][host]}
        return part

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
