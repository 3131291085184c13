"""Firecracker's API. It rejects fields that it does not know, so each is gated by release."""

import asyncio
import socket
from pathlib import Path
from typing import Any

import msgspec

from fleetspec.contract.host import Limits
from fleetspec.policy.compatibility import release_number
from fleetspec.scheduler.system.errors import OperationError, harmless

# Inside the jail.
MEMORY = "memory"
VMSTATE = "vmstate"
NEW_MEMORY = "memory.new"
NEW_VMSTATE = "vmstate.new"

_QUICK_SECONDS = 60
_SNAPSHOT_SECONDS = 1800
_MAX_ANSWER = 65536


def load_request(version: str) -> dict[str, object]:
    is_recent = release_number(version) >= (1, 13)
    tracking = "track_dirty_pages" if is_recent else "enable_diff_snapshots"
    return {
        "snapshot_path": VMSTATE,
        "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
        tracking: True,
        "resume_vm": False,
    }


def with_limits(machine: bytes, limits: Limits) -> dict[str, Any]:
    """Return a VM's configuration, with rate limiters on each of its drives and on its link."""
    config: dict[str, Any] = msgspec.json.decode(machine)
    for drive in config["drives"]:
        drive.update(_drive_limiter(limits))
    for link in config["network-interfaces"]:
        link.update(_link_limiters(limits))
    return config


def _drive_limiter(limits: Limits) -> dict[str, object]:
    buckets = {"bandwidth": _bucket(limits.disk_throughput), "ops": _bucket(limits.disk_operations)}
    return {"rate_limiter": buckets}


def _link_limiters(limits: Limits) -> dict[str, object]:
    buckets = {"bandwidth": _bucket(limits.network_throughput)}
    return {"rx_rate_limiter": buckets, "tx_rate_limiter": buckets}


def _bucket(each_second: int) -> dict[str, int]:
    return {"size": each_second, "refill_time": 1000}


class Api:
    def __init__(self, path: Path, version: str) -> None:
        self._path = str(path)
        self._version = version

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(self._path) == 0

    async def load(self) -> None:
        await self._request("PUT", "/snapshot/load", load_request(self._version))

    async def pause(self) -> None:
        await self._request("PATCH", "/vm", {"state": "Paused"})

    async def resume(self) -> None:
        await self._request("PATCH", "/vm", {"state": "Resumed"})

    async def is_paused(self) -> bool:
        # This waits behind a snapshot that an earlier scheduler began.
        return b'"Paused"' in await self._request("GET", "/", None, _SNAPSHOT_SECONDS)

    async def resume_if_paused(self) -> None:
        if await self.is_paused():
            await self.resume()

    async def limit(self, limits: Limits) -> None:
        # The system drive keeps the template's, so that a tight limit cannot starve the supervisor.
        for drive in ("image", "disk"):
            request = {"drive_id": drive, **_drive_limiter(limits)}
            await self._request("PATCH", f"/drives/{drive}", request)
        request = {"iface_id": "eth0", **_link_limiters(limits)}
        await self._request("PATCH", "/network-interfaces/eth0", request)

    async def snapshot(self, directory: str = ".", *, diff: bool) -> None:
        request = {
            "snapshot_type": "Diff" if diff else "Full",
            "snapshot_path": f"{directory}/{NEW_VMSTATE}",
            "mem_file_path": f"{directory}/{NEW_MEMORY}",
        }
        await self._request("PUT", "/snapshot/create", request, _SNAPSHOT_SECONDS)

    async def _request(
        self, method: str, path: str, body: object, timeout: float = _QUICK_SECONDS
    ) -> bytes:
        content = b"" if body is None else msgspec.json.encode(body)
        head = f"{method} {path} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n"
        try:
            async with asyncio.timeout(timeout):
                status, answer = await self._exchange(head.encode() + content)
        except TimeoutError:
            message = f"Firecracker did not answer {path} in {timeout} s"
            raise OperationError("failed", message) from None
        except (OSError, ValueError):
            raise OperationError("failed", f"Firecracker ended during {method} {path}") from None
        if not status.startswith(b"2"):
            said = harmless(answer.decode(errors="replace"))
            raise OperationError("failed", f"Firecracker refused {method} {path}: {said}")
        return answer

    async def _exchange(self, request: bytes) -> tuple[bytes, bytes]:
        # A bare socket: this is on the path of every wake, and the answers are tiny.
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(self._path)
            await loop.sock_sendall(connection, request)
            received = b""
            while len(received) < _MAX_ANSWER and (more := await loop.sock_recv(connection, 8192)):
                received += more
                head, ended, body = received.partition(b"\r\n\r\n")
                length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
                if ended and len(body) >= int(length or 0):
                    return head.partition(b" ")[2], body
        raise ConnectionResetError
