"""Decides whether the agent is ready for requests."""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from fleetspec.guest.image import HealthCheck
from fleetspec.guest.main_process import MainProcess
from fleetspec.guest.processes import Finished

START_SECONDS = 180

_Run = Callable[[list[str], float], Finished]


class Probe(NamedTuple):
    address: str
    ports: list[int]  # It is empty for an agent that serves no HTTP.
    health: str | None
    check: HealthCheck | None


def wait(probe: Probe, agent: MainProcess, run: _Run) -> tuple[int | None, str | None]:
    """Wait until the agent is ready, loops or is late. Return its port, and why it is not ready."""
    deadline = time.monotonic() + START_SECONDS
    while True:
        port, failure, pause = None, None, 0.05
        if probe.ports:
            port, failure = find_port(probe.address, probe.ports, probe.health)
        if probe.check and not failure:
            failure, pause = why_unhealthy(probe.check, run), 1.0
        if not failure or agent.is_crash_looping or time.monotonic() > deadline:
            return port, failure
        time.sleep(pause)


def find_port(address: str, ports: list[int], health: str | None) -> tuple[int, str | None]:
    """Return the first port that is ready, or else the likeliest one and why it is not."""
    failures = {}
    for port in ports:
        if (failure := why_not_ready(address, port, health)) is None:
            return port, None
        failures[port] = failure
    port = next((each for each in ports if "nothing listens" not in failures[each]), ports[-1])
    return port, failures[port]


def why_unhealthy(check: HealthCheck, run: _Run) -> str | None:
    done = run(check.command, check.timeout)
    if done.timed_out:
        return f"the image's HEALTHCHECK ran for more than {check.timeout:.0f} s"
    if done.status:
        return f"the image's HEALTHCHECK ended with status {done.status}: {done.last_words}"
    return None


def _status_line(address: str, port: int, request: str) -> str:
    """Send a request and return the status line, or "" if the server hangs up without one."""
    with socket.socket() as connection:
        connection.settimeout(10)
        connection.connect((address, port))
        line = b""
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as lines:
            connection.sendall(
                f"{request}\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
            )
            line = lines.readline(200)
            connection.settimeout(1)
            with contextlib.suppress(TimeoutError):
                lines.read(65536)
    return line.decode(errors="replace").strip()


def _why_no_http(address: str, port: int) -> str | None:
    """OPTIONS comes first because it runs none of the agent's GET handlers."""
    status = _status_line(address, port, "OPTIONS /fleetspec-ready HTTP/1.1")
    status = status or _status_line(address, port, "GET /fleetspec-ready HTTP/1.1")
    if not status.startswith("HTTP/"):
        return f"port {port} is open, but does not answer HTTP"
    if status.split()[1:2] == ["502"]:
        return f"port {port} is open, but the proxy there has no server behind it (502)"
    return None


def why_not_ready(address: str, port: int, health: str | None) -> str | None:
    try:
        if health is None:
            return _why_no_http(address, port)
        status = _status_line(address, port, f"GET {health} HTTP/1.0")
    except ConnectionRefusedError:
        return f"nothing listens on port {port} (listen on all addresses, not only on loopback)"
    except OSError as error:
        return f"port {port} does not answer: {error}"
    return None if status.partition(" ")[2].startswith("2") else f"GET {health} gave {status!r}"
