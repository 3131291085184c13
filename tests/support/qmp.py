"""Commands to the QEMU of a vm lab host."""

import contextlib
import json
import socket

from fleetspec.lab import vm


@contextlib.contextmanager
def connected(lab, host):
    """Yield a function that sends one command and returns its result."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(lab.record.home / host / vm.QMP_SOCKET))
        with connection.makefile("rw") as stream:

            def send(command, **arguments):
                print(json.dumps({"execute": command, "arguments": arguments}), file=stream)
                stream.flush()
                for message in map(json.loads, stream):
                    assert "error" not in message, message
                    if "return" in message:
                        return message["return"]
                raise ConnectionResetError(f"the QEMU of {host} has ended")

            send("qmp_capabilities")
            yield send
