"""A stand-in for the SSH connection to a bare machine, which records the commands that it gets.

Run as a program, it is the stock `pyinfra` command on such a machine, and prints those commands.
"""

import atexit
import re
import sys
from types import SimpleNamespace

BARE = """\
system debian 13
architecture x86_64
systemd yes
controllers cpu memory pids
kvm yes
virtualisation yes
tun yes
filesystem btrfs
mount_options rw
free 1000000 1000000
end yes
"""


def short(argv):
    """Write a command with the names of fleetspec's scripts in place of their text."""
    if argv[:2] == ["bash", "-c"] and argv[3] == "fleetspec-fenced":
        return short(argv[5:])
    if argv[:2] == ["bash", "-c"]:
        return " ".join(argv[3:]).strip()
    return re.sub(r"(?s)^bash -c '.*' (?=fleetspec-)", "", argv[-1])


class FakeConnection:
    """`answers` maps a pattern to the output of the commands that match. The rest print nothing."""

    def __init__(self, host, answers=None):
        self.host, self.commands, self.inputs = host, [], []
        self.answers = {"^fleetspec-observe": BARE, **(answers or {})}

    def run(self, argv, stdin=b"", timeout=None):
        self.commands.append(command := short(argv))
        self.inputs.append(stdin if isinstance(stdin, bytes) else stdin.read())
        found = (text for pattern, text in self.answers.items() if re.search(pattern, command))
        return SimpleNamespace(status=0, stdout=next(found, "").encode(), stderr=b"")

    def start(self, argv, timeout):
        self.commands.append(short(argv))
        return SimpleNamespace(read=lambda: b"locked\n", close=lambda: None)

    def close(self):
        pass


def _stock_pyinfra():
    from pyinfra_cli.main import main  # It patches gevent, so it comes first.

    from fleetspec.images import pins
    from fleetspec.ssh import connection

    def connect(host):
        made = FakeConnection(host)
        atexit.register(lambda: print(*made.commands, sep="\n", file=sys.__stdout__))
        return made

    pins.resolve, connection.Connection = pins.held, connect
    main()


if __name__ == "__main__":
    _stock_pyinfra()
