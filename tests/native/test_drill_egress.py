"""A drill's guest reaches its proxies on the host's loopback, and nothing else there."""

import contextlib
import sys

from fleetspec.contract import layout
from tests.native.egress_world import World

PROXY, OTHER, MAPPED = 80, 81, 82
SCHEDULER = f"""
import asyncio, sys
from fleetspec.scheduler import network

async def main():
    egress = network.Egress(network.Namespace.of_process(int(sys.argv[1])))
    egress.relayed = {{{PROXY}: {PROXY}, {MAPPED}: {PROXY}}}
    while await asyncio.to_thread(sys.stdin.readline):
        egress.allow("demo/drill", ())
        print("done", flush=True)

asyncio.run(main())
"""


class DrillWorld(World):
    def start_scheduler(self):
        command = [*self.host.enter, sys.executable, "-c", SCHEDULER, str(self.vm.pid)]
        self.scheduler = self.start(*command)


def test_only_a_relayed_port_at_the_gateways_address_is_open(tmp_path):
    with contextlib.ExitStack() as stack:
        world = DrillWorld(stack, tmp_path)
        world.allow()
        proxy = stack.enter_context(world.host.listen(PROXY))
        stack.enter_context(world.host.listen(OTHER))
        stack.enter_context(world.outside.listen(PROXY))
        near, far = world.joined(proxy, layout.HOST_ADDRESS)
        world.allow()  # as after a reload
        far.sendall(b"!")
        assert near.recv(1) == b"!"
        near, far = world.joined(proxy, layout.HOST_ADDRESS, MAPPED)
        far.sendall(b"?")
        assert near.recv(1) == b"?"
        assert not world.reaches(layout.HOST_ADDRESS, OTHER)
        assert not any(world.reaches(address, PROXY) for address in ("10.77.0.1", "10.77.0.2"))
