"""The baseline: jailer and Firecracker with nothing around them. Runs on the lab host.

All that can be done ahead is done outside the timed part: the namespace, the tap, the jail's
files. There are no cgroup limits, no rules, no verification and no handshake.
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

RELEASE = Path("/etc/fleetspec/current")
HOST = json.loads((RELEASE / "host.json").read_text())
ARTIFACTS = Path(HOST["storage"], "artifacts")
WORK = Path(HOST["storage"], "bench")
ROOT = WORK / "firecracker/bare/root"
UID = 1_800_000_000
GUEST = "100.127.255.254"


def exchange(path, method, target, body=None, headers=None):
    """One HTTP request, to a Unix socket's path or to an address and port."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_INET if isinstance(path, tuple) else socket.AF_UNIX)
    with contextlib.closing(connection):
        connection.sock.settimeout(900)
        connection.sock.connect(path if isinstance(path, tuple) else str(path))
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, target, content, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def sh(line):
    subprocess.run(line, shell=True, check=True)


class Bare:
    def __init__(self, agent, target, *preparations):
        """The first reply is to `target`. A guest gets `preparations` before its snapshot."""
        self._agent = RELEASE / "agents" / agent
        self._boot = json.loads((self._agent / "agent.json").read_text())["boot"]
        self._target, self._preparations = target, preparations

    def __enter__(self):
        shutil.rmtree(WORK, ignore_errors=True)
        WORK.mkdir()
        self.home = os.open("/proc/self/ns/net", os.O_RDONLY)
        os.unshare(os.CLONE_NEWNET)
        self.namespace = os.open("/proc/self/ns/net", os.O_RDONLY)
        sh(
            f"ip tuntap add tap0 mode tap user {UID} vnet_hdr; "
            "ip link set tap0 address 06:00:64:7f:ff:fd up; "
            "ip address add 100.127.255.253/30 dev tap0; "
            f"ip neighbour add {GUEST} lladdr 06:00:64:7f:ff:fe dev tap0 nud permanent"
        )
        # Copies, so that linking them changes no stamp of the scheduler's.
        for name in (HOST["artifacts"]["guest"], self._boot["image"]):
            sh(f"cp --reflink=auto {ARTIFACTS / name}/[!S]* {WORK}/")
        sh(f"cd {WORK}; truncate -s 2G blank.ext4; mke2fs -q -t ext4 -b 4096 blank.ext4")
        return self

    def __exit__(self, *_):
        os.setns(self.home, os.CLONE_NEWNET)
        shutil.rmtree(WORK)

    def boot(self):
        """Seconds from the jailer's start to the agent's first reply. Leaves a full snapshot."""
        self._prepare("blank.ext4", "vmlinux", "initrd")
        shutil.copy(self._agent / "vm.json", ROOT)
        with self._listener() as listener, self._jailer("--config-file", "vm.json") as started:
            line = listener.accept()[0].makefile("rwb", buffering=0)
            for op, args in (
                ("prepare", {"boot": self._boot, "persist": ["/data"], "identity": None}),
                ("release", {"hooks": {}, "health": None}),
            ):
                call = {"id": op, "generation": 0, "op": op, "args": args}
                line.write(json.dumps(call).encode() + b"\n")
                assert "error" not in (answer := json.loads(line.readline())), answer
            self._ask_agent(self._target)
            booted = time.monotonic() - started
            for target in self._preparations:
                self._ask_agent(target)
            self._full_snapshot()
        for name in ("state.new", "mem.new", "disk.ext4"):
            (ROOT / name).replace(WORK / name.removesuffix(".new"))
        return booted

    def load(self):
        """Seconds from the jailer's start to the agent's first reply, and for a full snapshot."""
        self._prepare("disk.ext4", "state", "mem")
        with self._listener(), self._jailer() as started:
            memory = {"backend_type": "File", "backend_path": "mem"}
            load = {"snapshot_path": "state", "mem_backend": memory, "resume_vm": True}
            while True:
                with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                    self._api("PUT", "/snapshot/load", load)
                    break
                time.sleep(0.003)
            self._ask_agent(self._target)
            return time.monotonic() - started, self._full_snapshot()

    def _full_snapshot(self):
        started = time.monotonic()
        self._api("PATCH", "/vm", {"state": "Paused"})
        paths = {"snapshot_path": "state.new", "mem_file_path": "mem.new"}
        self._api("PUT", "/snapshot/create", paths)
        return time.monotonic() - started

    def _prepare(self, disk, *shared):
        shutil.rmtree(ROOT.parent, ignore_errors=True)
        ROOT.mkdir(parents=True)
        for name in ("system.squashfs", "image.squashfs", *shared):
            os.link(WORK / name, ROOT / name)
        sh(f"cp --reflink=auto {WORK / disk} {ROOT}/disk.ext4; chown {UID} {ROOT}/disk.ext4; sync")

    def _listener(self):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(ROOT / "v.sock_1024"))
        os.chown(ROOT / "v.sock_1024", UID, UID)
        listener.listen()
        listener.settimeout(180)
        return listener

    @contextlib.contextmanager
    def _jailer(self, *arguments):
        binaries = ARTIFACTS / HOST["artifacts"]["firecracker"]
        options = f"--id bare --uid {UID} --gid {UID} --cgroup-version 2 --chroot-base-dir {WORK}"
        command = [binaries / "jailer", "--exec-file", binaries / "firecracker", *options.split()]
        started = time.monotonic()
        with subprocess.Popen(
            [*command, "--", "--api-sock", "api.sock", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        ) as process:
            try:
                yield started
            finally:
                process.send_signal(signal.SIGKILL)

    def _api(self, method, target, body):
        status, answer = exchange(ROOT / "api.sock", method, target, body)
        assert status == 204, answer

    def _ask_agent(self, target):
        status, answer = exchange((GUEST, 8080), "POST", target, b"a note")
        assert status == 200 and json.loads(answer), answer
