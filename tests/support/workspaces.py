"""The guest's real workspace server on loopback, for a live fleet whose VMs are fakes.

One server stands for every instance. Run as a program, this is that server, as process 1 of a
namespace that ends with it.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

from fleetspec.contract import workspace
from fleetspec.guest.workspace import frames, guard, launcher, server
from tests.support.command import CHECKOUT

DEV_SERVER = Path(__file__).with_name("lab_agents") / "dev_server/devserver.py"


class Guest(contextlib.ExitStack):
    def __init__(self, directory, fleet):
        super().__init__()
        self.home, self._state, self.instance = directory / "home", directory / "state", None
        for each in (self.home, self._state):
            each.mkdir()
        self.publish()
        door = fleet.door(lambda: self.instance)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.enter_context(mock.patch.object(workspace, "PORT", listener.getsockname()[1]))
            words = [listener.fileno(), self._state, door.listener.getsockname()[1]]
            own = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable]
            command = [*own, "-m", __name__, *map(str, words)]
            process = subprocess.Popen(command, cwd=CHECKOUT, pass_fds=[listener.fileno()])
        self.enter_context(process)
        self.callback(process.kill)

    def publish(self, lineage="0", **env):
        env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(self.home),
            **env,
        }
        own = {"user": [0, 0, [], str(self.home)], "workdir": str(self.home), "lineage": lineage}
        (self._state / launcher.SETTINGS).write_text(json.dumps({**own, "env": env}))

    def guard(self, instance):
        """Ask the gateway of this instance."""
        self.instance = instance
        self.publish(FLEETSPEC_GATEWAY_URL="set")

    @property
    def holds(self):
        return int((self._state / launcher.HOLDS).read_text())


@contextlib.contextmanager
def hostile(answer):
    """Stand where the guest would, and have `answer(request, line)` reply to each request."""

    def converse(connection):
        with contextlib.suppress(EOFError, OSError), connection:
            while True:
                answer(frames.Line(connection).receive()[0], frames.Line(connection))

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=converse, args=[listener.accept()[0]], daemon=True).start()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        mock.patch.object(workspace, "PORT", listener.getsockname()[1]),
    ):
        threading.Thread(target=accept, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    guard.GATEWAY = ("127.0.0.1", int(sys.argv[3]))
    server.serve(socket.socket(fileno=int(sys.argv[1])), "127.0.0.1", os.open(sys.argv[2], 0))
