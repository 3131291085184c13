"""`vm` hosts: QEMU machines that have KVM inside, and so run real Firecracker."""

import itertools
import random
import select
import socket
import subprocess
import time
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.errors import FleetspecError
from fleetspec.images import tools
from fleetspec.lab import access, emulator, processes, rootfs
from fleetspec.lab.state import Lab

TOOLS = (emulator.PROGRAM, "mke2fs", "debugfs", "mkfs.xfs")
MAX_HOSTS = 8
CAPACITY = "{vcpus: 1, memory: 3GiB, disk: 120GiB}"
READY = (
    "systemctl is-system-running --wait; "
    f"mountpoint {layout.DEFAULT_STORAGE} >&2 && ls /dev/kvm >&2"
)
QMP_SOCKET = "qmp.sock"

_LOOPBACK = "127.0.0.1"
# Linux hands out only higher ports by itself, so none of these is taken while its host is off.
_PORTS = range(20_000, 32_768)
_MEMORY_MIB = 4096
_STORAGE_BYTES = 128 * 2**30  # sparse
_CLOCK_DEADLINE = 90
_NETWORK_UNIT = "etc/systemd/system/lab-network.service"
_KERNEL_ARGUMENTS = (
    "root=/dev/vda rw console=ttyS0 quiet panic=0 net.ifnames=0 mitigations=off no_timer_check "
    "cryptomgr.notests fsck.mode=skip systemd.wants=lab-network.service "
    # Work that costs hardware little and the emulator much.
    "init_on_alloc=0 audit=0 nowatchdog clearcpuid=rep_good hardened_usercopy=off "
    "randomize_kstack_offset=0 norandmaps"
)
# OpenSSL picks vector code, which the emulator runs at under half the speed of its plain code.
# The one bit left is AES-NI, which does help.
_NO_VECTORS = "OPENSSL_ia32cap=0x0200000000000000:0"
_PLAIN_CRYPTO = {
    "etc/systemd/system.conf": f"[Manager]\nDefaultEnvironment={_NO_VECTORS}\n",
    "etc/ssh/sshd_config.d/emulated.conf": f"SetEnv {_NO_VECTORS}\n",
    "etc/sudoers.d/emulated": "Defaults env_keep += OPENSSL_ia32cap\n",
}


def endpoints(count: int) -> list[tuple[str, int]]:
    """Return a free loopback port for each host."""
    free = filter(_is_free, random.sample(_PORTS, len(_PORTS)))
    return [(_LOOPBACK, port) for port in itertools.islice(free, count)]


def _is_free(port: int) -> bool:
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def peer_address(name: str) -> str:
    """Return the address at which the lab's other hosts reach this one."""
    return f"10.0.3.{name.rpartition('-')[2]}"


def can_hang_guests() -> bool:
    return not _has_nested_kvm() and emulator.corrected() is None


def create(lab: Lab, name: str, system: Path) -> None:
    directory = lab.home / name
    image = rootfs.bootable(system)
    copy = ("cp", "--reflink=auto", "--sparse=always")
    tools.run(*copy, *image.iterdir(), directory, doing=f"copy {name}'s root disk")
    own = directory / access.OWN_FILES
    fstab = {"etc/fstab": f"/dev/vdb {layout.DEFAULT_STORAGE} xfs defaults 0 0\n"}
    settings = fstab | {
        _NETWORK_UNIT: (system / _NETWORK_UNIT).read_text() + _link_settings(lab, name)
    }
    for path, text in (settings if _has_nested_kvm() else settings | _PLAIN_CRYPTO).items():
        (own / path).parent.mkdir(parents=True, exist_ok=True)
        (own / path).write_text(text)
        (own / path).chmod(0o440 if "sudoers" in path else 0o644)
    files = [path.relative_to(own) for path in own.rglob("*") if path.is_file()]
    script = directory / "debugfs.script"
    script.write_text(
        "".join(f"cd /{file.parent}\nrm {file.name}\nwrite {file} {file.name}\n" for file in files)
    )
    root, storage = directory / "root.ext4", directory / "storage.xfs"
    tools.run("debugfs", "-w", "-f", script, root, cwd=own, doing=f"give {name} its keys")
    with storage.open("wb") as file:
        file.truncate(_STORAGE_BYTES)
    tools.run("mkfs.xfs", "-q", "-m", "reflink=1", storage, doing=f"format {name}'s storage")


def start(lab: Lab, name: str) -> None:
    host = lab.host(name)
    # QEMU holds no data of a raw disk itself: a finished write is in this machine's page cache,
    # and survives QEMU's death. So passing flushes on would only slow the lab down.
    disk = "if=virtio,format=raw,cache=unsafe,discard=unmap"
    forward = f"tcp:{host.address}:{host.port}-:22"
    processes.start(
        lab.home / name,
        [
            *(_program(), "-name", f"fleetspec-lab-{lab.id}-{name}"),
            *("-nodefaults", "-no-user-config", "-display", "none"),
            *_processor(),
            # With two, the emulator races with the kernel's code patching and the host dies.
            *("-smp", "1", "-m", str(_MEMORY_MIB)),
            *("-kernel", "kernel", "-initrd", "initrd", "-append", _KERNEL_ARGUMENTS),
            *("-drive", f"file=root.ext4,{disk}", "-drive", f"file=storage.xfs,{disk}"),
            *("-netdev", f"user,id=ssh,restrict=on,ipv6=off,hostfwd={forward}"),
            *("-device", "virtio-net-pci,netdev=ssh"),
            *(word for other in _others(lab, name) for word in _cable(name, other)),
            *("-device", "virtio-rng-pci", "-rtc", "base=utc,clock=host", "-serial", "stdio"),
            *("-qmp", f"unix:{QMP_SOCKET},server=on,wait=off"),
        ],
    )


def set_clock(lab: Lab, name: str) -> None:
    """The emulated RTC gives whole seconds, and a paused host's clock falls behind."""
    # The time is sent once the session is open, which takes long under emulation.
    line = 'date > /dev/null; echo; read now && date --set "@$now" > /dev/null'
    with subprocess.Popen(
        access.ssh_command(lab, name, [line]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as session:
        assert session.stdout is not None
        try:
            select.select([session.stdout], [], [], _CLOCK_DEADLINE)
            session.communicate(f"{time.time():.3f}\n".encode(), _CLOCK_DEADLINE)
        except subprocess.TimeoutExpired:
            pass
        finally:
            session.kill()
    if session.returncode != 0:
        raise FleetspecError(
            f"{name}: cannot set its clock; run `fleetspec lab down`, then `lab up`"
        )


def _others(lab: Lab, name: str) -> list[str]:
    return [host.name for host in lab.hosts if host.name != name]


def _cable(name: str, other: str) -> tuple[str, ...]:
    """Return QEMU's options for a direct link to another host, over sockets in the lab's home."""
    ends = f"local.type=unix,local.path={other}.link"
    ends += f",remote.type=unix,remote.path=../{other}/{name}.link"
    address = f"52:54:00:00:03:{int(name.rpartition('-')[2]):02x}"
    device = f"virtio-net-pci,netdev={other},mac={address}"
    return ("-netdev", f"dgram,id={other},{ends}", "-device", device)


def _link_settings(lab: Lab, name: str) -> str:
    """Return the lines of the network unit that configure the links to the other hosts."""
    text = ""
    for number, other in enumerate(_others(lab, name), 1):
        device = f"sys-subsystem-net-devices-eth{number}.device"
        ends = f"{peer_address(name)} peer {peer_address(other)}"
        text += f"[Unit]\nWants={device}\nAfter={device}\n[Service]\n"
        text += f"ExecStart=ip address add {ends} dev eth{number}\n"
        text += f"ExecStart=ip link set eth{number} up\n"
    return text


def _program() -> Path | str:
    return emulator.PROGRAM if _has_nested_kvm() else emulator.corrected() or emulator.PROGRAM


def _processor() -> tuple[str, ...]:
    if _has_nested_kvm():
        return ("-accel", "kvm", "-cpu", "host")
    return ("-accel", "tcg", "-cpu", "EPYC,+svm,+npt,check=off")


def _has_nested_kvm() -> bool:
    # /dev/kvm alone proves nothing: without these flags it may open and be too slow to boot.
    flags = {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
    nesting = Path("/sys/module").glob("kvm_*/parameters/nested")
    nested = any(setting.read_text().strip() in ("1", "Y") for setting in nesting)
    return bool(flags) and nested and Path("/dev/kvm").exists()
