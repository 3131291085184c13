"""`container` hosts: systemd-nspawn at native speed, with no KVM.

The hosts share a bridge in a namespace of its own, where this machine's firewall has no say.
One veth pair leads from there to this machine. Nothing has a default route.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import tools
from fleetspec.lab import processes
from fleetspec.lab.state import Lab

TOOLS = ("systemd-nspawn", "ip", "unshare")
MAX_HOSTS = 64
# Nominal: these hosts boot no guests, and should take any fleet that one wants to roll out.
CAPACITY = "{vcpus: 64, memory: 256GiB, disk: 4TiB}"
READY = "systemctl is-system-running --wait; test -S /run/systemd/private"

_NAMESPACES = Path("/run/netns")
_NETWORK = "198.18"  # reserved for benchmarks, so no real host has such an address
_FIRST_HOST = 11
_EXIT_DEADLINE = 60

# Runs in a mount namespace that ends with the host, so no mount or file of nspawn's outlives it.
_BOOT = """
echo $$ > "$1/cgroup.procs"
touch net && mount --bind "$2" net
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p root work
mount -t overlay overlay -o lowerdir=system,upperdir=own,workdir=work root ||
    cp -a system/. own/. root
exec env SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 systemd-nspawn --boot --quiet --directory=root \
    --machine="$3" --register=no --keep-unit --network-namespace-path="$PWD/net" \
    --capability=CAP_NET_ADMIN --resolv-conf=off --timezone=off --link-journal=no \
    --console=read-only
"""


def endpoints(lab: Lab, count: int) -> list[tuple[str, int]]:
    """Make the lab's network, and return an address on it for each host."""
    _cgroup(lab).mkdir()
    switch = _label(lab)
    _ip("netns", "add", switch)
    _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
    subnet = _connect(switch)
    _ip("-n", switch, "link", "set", "uplink", "master", "bridge0", "up")
    return [(f"{subnet}.{_FIRST_HOST + index}", 22) for index in range(count)]


def start(lab: Lab, name: str, system: Path) -> None:
    switch, namespace = _label(lab), f"{_label(lab)}-{name}"
    _ip("netns", "add", namespace)
    _ip("-n", switch, "link", "add", name, "type", "veth", "peer", "eth0", "netns", namespace)
    _ip("-n", switch, "link", "set", "dev", name, "master", "bridge0", "up")
    _ip("-n", namespace, "address", "add", f"{lab.host(name).address}/24", "dev", "eth0")
    _ip("-n", namespace, "link", "set", "eth0", "up")
    cgroup = _cgroup(lab) / name
    cgroup.mkdir()
    (lab.home / name / "system").symlink_to(system)
    boot = ("unshare", "--mount", "sh", "-ec", _BOOT, "sh")
    processes.start(lab.home / name, [*boot, cgroup, _NAMESPACES / namespace, name])


def remove(lab: Lab) -> None:
    """End the hosts' processes, and remove their cgroups and network."""
    if _unified_hierarchy() is not None:
        _remove_cgroup(_cgroup(lab))
    # A namespace takes its links with it, but only some time after it is deleted.
    if (_NAMESPACES / _label(lab)).exists():
        with contextlib.suppress(tools.ToolError):
            _ip("-n", _label(lab), "link", "delete", "uplink")
    for namespace in _NAMESPACES.glob(f"{_label(lab)}*"):
        _ip("netns", "delete", namespace.name)


def _connect(switch: str) -> str:
    """Link this machine to the switch. Taking a link's name reserves the subnet of its number."""
    routes = json.loads(_ip("-json", "-4", "route", "show", "table", "all"))
    for number in range(1, 255):
        link, subnet = f"fleetlab{number}", f"{_NETWORK}.{number}"
        if any(route["dst"].startswith(f"{subnet}.") for route in routes):
            continue
        try:
            _ip("link", "add", link, "type", "veth", "peer", "uplink", "netns", switch)
        except tools.ToolError as error:
            if "File exists" in str(error):
                continue
            raise
        _ip("address", "add", f"{subnet}.1/24", "dev", link)
        _ip("link", "set", link, "up")
        return subnet
    raise FleetspecError(f"every subnet of {_NETWORK}.0.0/16 is in use; bring another lab down")


def _remove_cgroup(top: Path) -> None:
    deadline = time.monotonic() + _EXIT_DEADLINE
    while top.exists():
        with contextlib.suppress(OSError):
            _kill_members(top)
            for group, _, _ in os.walk(top, topdown=False):
                os.rmdir(group)
            return
        if time.monotonic() > deadline:
            raise FleetspecError(
                f"{top}: its processes are still there {_EXIT_DEADLINE}s after SIGKILL; "
                "look for a stalled disk in `dmesg`, then run `fleetspec lab down` again"
            )
        time.sleep(0.05)


def _kill_members(top: Path) -> None:
    if (top / "cgroup.kill").exists():
        (top / "cgroup.kill").write_text("1")
        return
    for members in top.rglob("cgroup.procs"):  # before Linux 5.14
        for pid in filter(None, map(int, members.read_text().split())):
            os.kill(pid, signal.SIGKILL)


def _cgroup(lab: Lab) -> Path:
    hierarchy = _unified_hierarchy()
    if hierarchy is None:
        raise FleetspecError("container hosts need cgroup v2, which is not mounted; use --kind vm")
    return hierarchy / _label(lab)


def _unified_hierarchy() -> Path | None:
    mounts = (Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/unified"))
    return next((mount for mount in mounts if (mount / "cgroup.controllers").exists()), None)


def _label(lab: Lab) -> str:
    return f"fleetspec-lab-{lab.id}"


def _ip(*arguments: str) -> str:
    remedy = "container hosts need a machine that lets root make network namespaces"
    return tools.run("ip", *arguments, doing=f"run `ip {' '.join(arguments)}`", remedy=remedy)
