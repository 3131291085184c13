"""Reads a host's key, and then its capacity."""

import base64
import hashlib
from dataclasses import replace

from fleetspec.inventory.listing import Settings
from fleetspec.spec import Host
from fleetspec.ssh.connection import Connection
from fleetspec.ssh.errors import HostError, UnknownHostKeyError

_MEASURE = """
nproc
sed -n 's/^MemTotal: *\\([0-9]*\\).*/\\1/p' /proc/meminfo
path=$1
until [ -e "$path" ]; do path=$(dirname "$path"); done
df -k --output=size "$path" | tail -n 1
"""


def fingerprint(key: str) -> str:
    digest = hashlib.sha256(base64.b64decode(key.split()[1])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


def look(host: Host) -> tuple[str, Settings | None]:
    """Return the host's key, and its capacity if that key is trusted. Otherwise nothing logs in."""
    try:
        with Connection(host) as connection:
            return connection.host_key, _capacity(connection)
    except UnknownHostKeyError as error:
        if error.key is None:
            raise
        return error.key, None


def capacity(host: Host, key: str) -> Settings:
    with Connection(replace(host, host_key=key)) as connection:
        return _capacity(connection)


def _capacity(connection: Connection) -> Settings:
    host = connection.host
    numbers = connection.run(["sh", "-c", _MEASURE, "sh", host.storage.path]).stdout.split()
    if len(numbers) != 3 or not all(map(bytes.isdigit, numbers)):
        raise HostError(host.name, "cannot read its capacity; is it Debian or Ubuntu?")
    cpus, memory, disk = map(int, numbers)
    return {"vcpus": str(cpus), "memory": _size(memory), "disk": _size(disk)}


def _size(kibibytes: int) -> str:
    """Round down, so that a slightly different reading after a reboot changes nothing."""
    return f"{kibibytes >> 20}GiB" if kibibytes >> 23 else f"{kibibytes >> 17 << 7}MiB"
