"""The health check's probe: a scratch instance goes through a real start, sleep and wake."""

import asyncio
import time

from fleetspec.contract import layout
from fleetspec.contract.control import Probed
from fleetspec.scheduler.lifecycle.instance import Instance
from fleetspec.scheduler.lifecycle.manager import InstanceManager
from fleetspec.scheduler.system.errors import OperationError
from fleetspec.scheduler.system.release import PROBE_TENANT
from fleetspec.scheduler.system.storage import new_id

_ANSWER_SECONDS = 30


async def probe(manager: InstanceManager) -> Probed:
    instance = manager.registry.create(PROBE_TENANT, "probe", new_id(), scratch=True)
    async with manager.audit.operation(None, "probe"):
        try:
            await _ask_generation(manager, instance)
            started = time.monotonic()
            await manager.sleep(instance)
            slept = time.monotonic()
            await _ask_generation(manager, instance)
            if instance.row.reason != "wake":
                message = "the probe VM lost its memory; see the scheduler's journal"
                raise OperationError("failed", message)
            return Probed(sleep_seconds=slept - started, wake_seconds=time.monotonic() - slept)
        finally:
            await manager.erase(instance)


async def _ask_generation(manager: InstanceManager, instance: Instance) -> None:
    """Fetch the file that the supervisor wrote at this wake from the probe's web server."""
    loop = asyncio.get_running_loop()
    async with manager.lease(instance) as vm, asyncio.timeout(_ANSWER_SECONDS):
        with vm.callers.namespace.socket() as connection:
            connection.setblocking(False)
            port = manager.release.probe.config.boot.port
            await loop.sock_connect(connection, (layout.GUEST_ADDRESS, port))
            await loop.sock_sendall(connection, b"GET /generation HTTP/1.0\r\n\r\n")
            answer = b""
            while more := await loop.sock_recv(connection, 4096):
                answer += more
    if not answer.endswith(f"\r\n\r\n{instance.row.generation}\n".encode()):
        raise OperationError("failed", f"the probe VM gave a wrong answer: {answer[-80:]!r}")
