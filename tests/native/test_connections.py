"""What the guest does to a checkpoint's connections, here in a network namespace."""

import subprocess
import sys

PROGRAM = """
import os, socket, subprocess
from fleetspec.guest import connections
setup = "link set lo up\\naddress add 10.77.7.1/32 dev lo\\naddress add 10.77.7.2/32 dev lo"
subprocess.run(["ip", "-b", "-"], input=setup.encode(), check=True)
listener = socket.create_server(("", 80), family=socket.AF_INET6, dualstack_ipv6=True)
ends = [("10.77.7.1", "10.77.7.2"), ("10.77.7.1",) * 2, ("127.0.0.1", "127.0.0.2"), ("::1",) * 2]
clients = [socket.create_connection((far, 80), 5, (near, 0)) for near, far in ends]
servers = [listener.accept()[0] for _ in ends]
connections.reset_outside([os.getpid()])
for client, server in zip(clients, servers):
    try:
        server.sendall(b"kept")
        print(client.recv(4).decode())
    except ConnectionError:
        print("reset")
"""


def test_only_connections_that_leave_the_guest_are_reset():
    command = ["unshare", "--net", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True).split() == ["reset", *["kept"] * 3]
