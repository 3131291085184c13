"""Describes the CPU and the kernel that saved memory must be compatible with."""

import fcntl
import os
import struct
from pathlib import Path

from fleetspec.contract.manifest import Platform

# These are KVM_GET_SUPPORTED_CPUID, `struct kvm_cpuid2` and `struct kvm_cpuid_entry2`.
_GET_SUPPORTED_CPUID = 0xC008AE05
_HEADER, _ENTRY = struct.Struct("=I4x"), struct.Struct("=II4xIIII12x")
_MOST_ENTRIES = 256
# The registers whose bits are features, as LEAF.SUBLEAF.REGISTER, with the bits that no guest
# depends on: nested virtualisation, and the claims that a CPU is not vulnerable.
_IGNORED_BITS = {
    "1.0.ecx": 1 << 5,
    "1.0.edx": 0,
    "7.0.ebx": 0,
    "7.0.ecx": 0,
    "7.0.edx": 0,
    "7.1.eax": 0,
    "7.1.edx": 0,
    "d.0.eax": 0,
    "d.1.eax": 0,
    "40000001.0.eax": 0,
    "80000001.0.ecx": 1 << 2,
    "80000001.0.edx": 0,
    "80000008.0.ebx": 1 << 26 | 1 << 29,
}


def current() -> Platform:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = (line.partition(":") for line in first_cpu.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    numbers = "-".join(fields.get(name, "?") for name in ("cpu family", "model", "stepping"))
    cpu, system = f"{fields.get('model name', 'unknown')} ({numbers})", os.uname()
    has_kvm = {"vmx", "svm"} & set(fields.get("flags", "").split())
    features = _guest_features() if has_kvm else {}
    return Platform(architecture=system.machine, cpu=cpu, kernel=system.release, features=features)


def _guest_features() -> dict[str, int]:
    """Ask KVM, as Firecracker does. /proc/cpuinfo also lists features that no guest sees."""
    table = bytearray(_HEADER.pack(_MOST_ENTRIES) + bytes(_ENTRY.size * _MOST_ENTRIES))
    try:
        with open("/dev/kvm", "rb", buffering=0) as kvm:
            fcntl.ioctl(kvm, _GET_SUPPORTED_CPUID, table)
    except OSError:
        return {}  # No VM can start either, and each attempt says why.
    (count,) = _HEADER.unpack_from(table)
    entries = _ENTRY.iter_unpack(table[_HEADER.size :][: count * _ENTRY.size])
    return {
        name: bits & ~_IGNORED_BITS[name]
        for leaf, subleaf, *values in entries
        for register, bits in zip(("eax", "ebx", "ecx", "edx"), values, strict=True)
        if (name := f"{leaf:x}.{subleaf}.{register}") in _IGNORED_BITS
    }
