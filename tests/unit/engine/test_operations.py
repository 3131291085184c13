"""Each case gives an operation its arguments and the host's answer, and lists what it must run."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyinfra.context import ctx_config, ctx_host

from fleetspec.engine import operations
from fleetspec.ssh.errors import HostError

FILE = Path(__file__)
STAT = "user=root group=root mode={} atime=1 mtime=1 ctime=1 size=9 {}"
HEALTH = 'HTTP/1.0 200 OK\r\nServer: x\r\n\r\n{"version":"1","digest":"%s","runtime":"r"}'

ARGUMENTS = {
    "artifact": {"directory": "/srv", "artifact": "guest-1", "build": lambda name: FILE},
    "durable_file": {"directory": "/my srv", "filename": "id", "content": b"abc"},
    "staged_release": {
        "release": "new",
        "contents": SimpleNamespace(archive=lambda: b"secret tar"),
        "storage": "/srv",
    },
    "current_release": {"release": "new", "requires": ["/srv/guest-1"]},
    "scheduler": {"digest": "new"},
}
PUT = ("fleetspec-storage put /my srv id 3", b"abc")
SWITCH = ("fleetspec-release switch new /srv/guest-1", b"")
LOAD = ("fleetspec-release load", b"")


def checksum(content):
    return f"{hashlib.sha256(content).hexdigest()}  /my srv/id"


def current(release):
    return STAT.format("lrwxrwxrwx", f"'/etc/fleetspec/current' -> 'releases/{release}'")


# The operation, the case, the output of its fact, and the one command with its input.
CASES = [
    ("artifact", "missing", "", ("fleetspec-artifact /srv guest-1", FILE.read_bytes())),
    ("artifact", "no change", "yes", None),
    ("durable_file", "missing", "", PUT),
    ("durable_file", "other content", checksum(b"old"), PUT),
    ("durable_file", "no change", checksum(b"abc"), None),
    ("staged_release", "missing", "", ("fleetspec-release stage new /srv", b"secret tar")),
    ("staged_release", "no change", STAT.format("drwxr-xr-x", "'new'"), None),
    ("current_release", "first", "", SWITCH),
    ("current_release", "another", current("old"), SWITCH),
    ("current_release", "not a link", STAT.format("drwxr-xr-x", "'current'"), SWITCH),
    ("current_release", "no change", current("new"), None),
    ("scheduler", "stopped", "", LOAD),
    ("scheduler", "failing", "HTTP/1.0 500 Error\r\n\r\n{}", LOAD),
    ("scheduler", "another release", HEALTH % "old", LOAD),
    ("scheduler", "no change", HEALTH % "new", None),
]


def run(connector, operation, **arguments):
    with ctx_host.use(connector.host), ctx_config.use(connector.host.state.config):
        getattr(operations, operation)(name=operation, **arguments)
    return list(zip(connector.connection.commands, connector.connection.inputs, strict=True))


@pytest.mark.parametrize(
    ("operation", "fact", "command"),
    [pytest.param(op, fact, command, id=f"{op}: {case}") for op, case, fact, command in CASES],
)
def test_an_operation_reads_one_fact_and_runs_what_is_missing(connector, operation, fact, command):
    connector.connection.answers = {"": fact}
    _, *changes = run(connector, operation, **ARGUMENTS[operation])
    assert changes == ([command] if command else [])


@pytest.mark.parametrize(("option", "suffix"), [("reloaded", ""), ("restarted", " restart")])
def test_a_reload_or_restart_can_be_forced(connector, option, suffix):
    connector.connection.answers = {"": HEALTH % "new"}
    assert run(connector, "scheduler", digest="new", **{option: True}) == [(LOAD[0] + suffix, b"")]


def test_a_called_functions_error_reaches_apply_as_it_is(connector):
    def fail():
        raise HostError("one", "it is unhealthy")

    with pytest.raises(HostError, match="it is unhealthy"):
        run(connector, "call", function=fail)
