"""The scratch VM of the health check. It runs on the system drive, so it needs no image."""

from fleetspec.contract.host import Boot

PROBE_BOOT = Boot(
    image="",
    command=("/usr/bin/busybox", "httpd", "-f", "-p", "8080", "-h", "/run/fleetspec"),
    memory=128 * 2**20,
    disk=64 * 2**20,
)
