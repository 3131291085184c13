"""A VM and a scheduler, each cut down to its network, as processes of their own."""

import asyncio
import fcntl
import os
import select
import struct
import subprocess
import sys
from pathlib import Path

from fleetspec import resources
from fleetspec.contract import layout
from fleetspec.contract.risk import ServiceConfig
from fleetspec.scheduler import network
from fleetspec.scheduler.system import namespaces


def attach(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", name.encode(), 0x5002))
    fcntl.ioctl(tap, 0x400454D0, 0x7)  # checksums and segmentation are left undone, as by virtio
    return tap


def vm(rules_file):
    """Stays in the VM's namespace, and passes frames to a child's, set up as a guest's is."""
    with open(rules_file, "rb") as file:
        rules = file.read()
    asyncio.run(network.prepare_spare(rules))
    network.build(0, rules)
    ours, outer = os.open("/proc/self/ns/net", os.O_RDONLY), attach(layout.TAP)
    namespaces.unshare(namespaces.NETWORK)
    inner = attach("eth0")
    init = (resources.PACKAGE / "guest/init.sh").read_text().splitlines()
    lines = [line for line in init if "eth0" in line or " ip " in line or " arp " in line]
    settings = {
        "busybox": "busybox",
        "PATH": os.environ["PATH"],
        "fs_address": layout.GUEST_ADDRESS,
        "fs_gateway": layout.HOST_ADDRESS,
        "fs_gateway_mac": layout.HOST_MAC,
        "fs_address6": layout.GUEST_ADDRESS6,
        "fs_link6": layout.GUEST_LINK6,
        "fs_gateway6": layout.HOST_LINK6,
    }
    script = "\n".join([f"ip link set eth0 address {layout.GUEST_MAC}", *lines])
    subprocess.run(["sh", "-ec", script], env=settings, check=True)
    guest = subprocess.Popen(["cat"])
    namespaces.enter(ours, namespaces.NETWORK)
    print(guest.pid, flush=True)
    while True:
        for tap in select.select([inner, outer], [], [])[0]:
            os.write(inner + outer - tap, os.read(tap, 2**17))


async def scheduler(pid, ticket):
    """Each line of its input lists the destinations from then on. At the end it hands over.

    A URL in a line is a service, and a word that starts with @ is a host of the fleet.
    The line `?` asks how many connections await a reply.
    """
    egress = network.Egress(network.Namespace.of_process(int(pid)), Path(ticket))
    while line := await asyncio.to_thread(sys.stdin.readline):
        words = line.split()
        if words == ["?"]:
            print(sum(flow.awaits_reply for flow in egress.flows()), flush=True)
            continue
        destinations = tuple(word for word in words if "://" not in word and word[0] != "@")
        services = [ServiceConfig(kind="http", url=word) for word in words if "://" in word]
        hosts = [word[1:] for word in words if word[0] == "@"]
        egress.allow("demo/agent", destinations, services, hosts)
        print("done", flush=True)
    egress.park(Path(ticket), lambda keeper: None)
    os._exit(0)


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    vm(*arguments) if role == "vm" else asyncio.run(scheduler(*arguments))
