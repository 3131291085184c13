"""A guest, its VM, a host and servers, each in a network namespace that is made here."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.host import Limits
from fleetspec.contract.probe import PROBE_BOOT
from fleetspec.render.templates import Templates
from fleetspec.scheduler.system import namespaces

HOSTS = """
10.77.0.2 api.lab.test inner.cdn.lab.test
198.51.100.2 a.cdn.lab.test b.cdn.lab.test cdn.lab.test
198.51.100.3 beta.cdn.lab.test
fd77::2 api.lab.test
10.77.0.3 other.lab.test
10.77.0.1 self.lab.test
127.0.0.1 loop.lab.test
::ffff:10.77.0.1 mapped.lab.test
""" + "".join(f"2001:db8::1:{n} many.cdn.lab.test\n" for n in range(40))
# These are not private, but they too exist only in the namespaces that are made here.
PUBLIC, PUBLIC_TOO, PUBLIC6 = "198.51.100.2", "198.51.100.3", "2001:db8::2"
STAND_INS = [sys.executable, str(Path(__file__).with_name("stand_ins.py"))]


class Place:
    """The network namespace of a process."""

    def __init__(self, pid):
        self.pid = pid
        self.enter = ["nsenter", "-t", str(pid), "-n"]

    def sh(self, line):
        return subprocess.check_output([*self.enter, "sh", "-ec", line], text=True)

    def socket(self, *kind):
        def make():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                namespaces.enter(namespace.fileno(), namespaces.NETWORK)
            return socket.socket(*kind)

        with ThreadPoolExecutor(1) as thread:
            sock = thread.submit(make).result()
        sock.settimeout(20)
        return sock

    def listen(self, port):
        listener = self.socket(socket.AF_INET6)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen(1024)
        return listener


class World:
    def __init__(self, stack, directory):
        self.stack, self.directory = stack, directory
        self.host, self.outside = self.place(), self.place()
        self.host.sh(
            f"ip link add name out type veth peer name in netns {self.outside.pid}; "
            "ip link set lo up; ip link set out up; "
            "ip address add 10.77.0.1/24 dev out; ip address add fd77::1/64 dev out nodad; "
            "ip address add 198.51.100.1/24 dev out; ip address add 2001:db8::1/64 dev out nodad"
        )
        self.outside.sh(
            "ip link set lo up; ip link set in up; for n in 2 3; do "
            "ip address add 10.77.0.$n/24 dev in; ip address add fd77::$n/64 dev in nodad; "
            "ip address add 198.51.100.$n/24 dev in; "
            "ip address add 2001:db8::$n/64 dev in nodad; done"
        )
        rules = directory / "rules"
        rules.write_bytes(
            Templates("1.16.2").vm_files(PROBE_BOOT, (), Limits())[layout.NETWORK_FILE]
        )
        vm = self.start(*self.host.enter, *STAND_INS, "vm", rules)
        self.vm, self.guest = Place(vm.pid), Place(int(vm.stdout.readline()))
        self.start_scheduler()

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.stack.callback(process.kill)
        return process

    def place(self):
        process = self.start("unshare", "-n", "sh", "-c", "echo; exec cat")
        process.stdout.readline()
        return Place(process.pid)

    def with_files(self, files):
        """The start of a command that sees these in /etc."""
        mounts = ""
        for name, content in files.items():
            (self.directory / name).write_text(content)
            mounts += f"mount --bind {self.directory / name} /etc/{name}; "
        return ["unshare", "-m", "sh", "-ec", mounts + 'exec "$@"', "sh"]

    def start_scheduler(self):
        files = self.with_files({"hosts": HOSTS, "nsswitch.conf": "hosts: files\n"})
        command = [*self.host.enter, *files, *STAND_INS, "scheduler", str(self.vm.pid)]
        self.scheduler = self.start(*command, self.directory / "ticket")

    def kill_scheduler(self):
        self.scheduler.kill()
        self.scheduler.wait()

    def allow(self, *destinations):
        print(*destinations, file=self.scheduler.stdin, flush=True)
        assert self.scheduler.stdout.readline() == "done\n"

    def awaiting(self):
        print("?", file=self.scheduler.stdin, flush=True)
        return int(self.scheduler.stdout.readline())

    def restart_scheduler(self):
        self.scheduler.stdin.close()
        assert self.scheduler.wait() == 0
        self.start_scheduler()

    def connect(self, address, port):
        sock = self.guest.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.stack.enter_context(sock).connect((address, port))
        return sock

    def reaches(self, address, port):
        """A denial is a refusal at once: a timeout fails the test."""
        try:
            self.connect(address, port).close()
        except ConnectionRefusedError:
            return False
        return True

    def joined(self, listener, address="10.77.0.2", port=None):
        near = self.connect(address, port or listener.getsockname()[1])
        far = self.stack.enter_context(listener.accept()[0])
        far.settimeout(20)
        near.sendall(b"?")
        assert far.recv(1) == b"?"
        return near, far

    def resolve(self, name):
        """With the C library's resolver."""
        files = self.with_files({"resolv.conf": f"nameserver {layout.HOST_ADDRESS}\n"})
        command = [*self.guest.enter, *files, "getent", "-s", "dns", "ahosts", name]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=4).stdout
        return {line.split()[0] for line in lines.splitlines()}

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.scheduler.pid}/fd"))
