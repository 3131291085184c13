"""A connection to a host, and commands on it that run as root under a deadline."""

import contextlib
import io
import logging
import os
import shlex
import socket
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Self

import paramiko

from fleetspec.spec import Host
from fleetspec.ssh import errors
from fleetspec.ssh.login import HANDSHAKE_SECONDS, log_in
from fleetspec.ssh.route import Hop, route_to

CONNECT_SECONDS = 15
SILENCE_SECONDS = 60
START_SECONDS = 60
CHUNK = 256 * 1024
MAX_STDERR = 64 * 1024
# Printed once a command is root. Whatever a login script says before it is dropped.
STARTED = b"fleetspec-started\n"
BROKEN = (paramiko.SSHException, EOFError, OSError)

# Paramiko logs a traceback for each failure that we report in words.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False

# sshd drops logins beyond ten unfinished ones, and many hosts may share one jump host.
_handshakes: dict[tuple[str, int], threading.Semaphore] = defaultdict(
    lambda: threading.Semaphore(8)
)


@dataclass(frozen=True)
class Result:
    status: int
    stdout: bytes
    stderr: bytes


class Command:
    """A running command's streams."""

    def __init__(self, connection: "Connection", channel: paramiko.Channel) -> None:
        self._connection = connection
        self._channel = channel
        self._unread = b""
        self._stderr = b""
        self._limit = 0.0
        self._deadline = 0.0

    def allow(self, seconds: float) -> None:
        """Set the deadline for all that follows."""
        self._limit, self._deadline = seconds, time.monotonic() + seconds

    def await_start(self) -> bool:
        while STARTED not in self._unread:
            data = self._receive()
            if not data:
                return False
            self._unread = self._unread[-len(STARTED) :] + data
        self._unread = self._unread.partition(STARTED)[2]
        return True

    def read(self, size: int = CHUNK) -> bytes:
        """At least one byte, or none at the end."""
        data = self._unread or self._receive()
        self._unread = data[size:]
        return data[:size]

    def write(self, data: bytes) -> bool:
        """False when the command no longer listens; its status and stderr say why."""
        for start in range(0, len(data), CHUNK):
            try:
                self._channel.settimeout(self._remaining())
                self._channel.sendall(data[start : start + CHUNK])
            except TimeoutError:
                raise self._late() from None
            except BROKEN:
                return False
        return True

    def finish(self) -> Result:
        """Close its input, and wait for its end."""
        with contextlib.suppress(*BROKEN):
            self._channel.shutdown_write()
        stdout = b"".join(iter(self.read, b""))
        if not self._channel.status_event.wait(self._remaining()):
            raise self._late()
        self._drain_stderr()
        status = self._channel.recv_exit_status()
        self.close()
        if status < 0 and not self._connection.alive:
            raise self._connection.lost()
        return Result(status, stdout, self._stderr)

    @property
    def ended(self) -> bool:
        return bool(self._channel.closed or self._channel.eof_received)

    def close(self) -> None:
        with contextlib.suppress(*BROKEN):
            self._channel.close()

    def _receive(self) -> bytes:
        while True:
            # Unread stderr uses up the channel's window, and would stall stdout.
            self._drain_stderr()
            self._channel.settimeout(min(self._remaining(), 1.0))
            try:
                return self._channel.recv(CHUNK)
            except TimeoutError:
                continue
            except BROKEN:
                raise self._connection.lost() from None

    def _drain_stderr(self) -> None:
        with contextlib.suppress(*BROKEN):
            while self._channel.recv_stderr_ready():
                self._stderr = (self._stderr + self._channel.recv_stderr(CHUNK))[-MAX_STDERR:]

    def _remaining(self) -> float:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise self._late()
        return remaining

    def _late(self) -> errors.DeadlineError:
        self.close()
        return errors.DeadlineError(
            self._connection.host.name,
            f"no answer within {self._limit:g} s; look at the host's load, then try again",
        )


class Connection:
    """Connects when it is made. Several threads may start commands on one."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._opened = contextlib.ExitStack()
        hops = route_to(host)
        self.user = hops[-1].user
        try:
            with _handshakes[hops[0].address, hops[0].port]:
                self._enter(hops[0], self._dial(hops[0]))
            for hop in hops[1:]:
                with _handshakes[hop.address, hop.port]:
                    self._enter(hop, self._forward(hop))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    @property
    def alive(self) -> bool:
        return self._transport.is_active()

    def lost(self) -> errors.UnreachableError:
        return errors.UnreachableError(
            self.host.name, "the SSH connection broke; check the network, then try again"
        )

    def start(self, argv: Sequence[str], timeout: float) -> Command:
        """Start `argv` as root. Secrets go to its input, never into `argv`."""
        words = ["sh", "-c", f'echo {STARTED.decode().strip()}; exec "$@"', "sh", *argv]
        if self.user != "root":
            words = ["sudo", "-n", *words]
        try:
            channel = self._transport.open_session(timeout=START_SECONDS)
            with _closing_after(START_SECONDS, channel):
                channel.exec_command(shlex.join(words))
        except BROKEN:
            raise self.lost() from None
        command = Command(self, channel)
        command.allow(START_SECONDS)
        if not command.await_start():
            raise self._not_started(command.finish())
        command.allow(timeout)
        return command

    def run(
        self, argv: Sequence[str], *, stdin: bytes | IO[bytes] = b"", timeout: float = 120
    ) -> Result:
        command = self.start(argv, timeout)
        source = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        try:
            while (data := source.read(CHUNK)) and command.write(data):
                pass
            return command.finish()
        finally:
            command.close()

    def _not_started(self, result: Result) -> errors.HostError:
        said = errors.printable(result.stderr) or f"exit status {result.status}"
        if self.user == "root":
            return errors.HostError(
                self.host.name, f"root cannot run commands ({said}); set `ssh.user` to one who can"
            )
        needs_password = "password" in said or "authentication" in said
        problem = "sudo needs a password" if needs_password else f"sudo failed ({said})"
        return errors.SudoError(
            self.host.name,
            f"{problem} for {self.user}; put `{self.user} ALL=(ALL) NOPASSWD: ALL` in a file "
            "under /etc/sudoers.d, or set `ssh.user` to root",
        )

    def _enter(self, hop: Hop, link: Any) -> None:
        self._transport = log_in(self.host.name, hop, link)
        self._opened.callback(_hang_up, self._transport)

    def _dial(self, hop: Hop) -> socket.socket:
        if hop.proxy_command:
            ours, theirs = socket.socketpair()
            with theirs:
                os.set_blocking(theirs.fileno(), True)
                proxy = subprocess.Popen(
                    ["sh", "-c", f"exec {hop.proxy_command}"],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    start_new_session=True,
                )
            self._opened.callback(proxy.wait)
            self._opened.callback(proxy.kill)
            return self._opened.enter_context(ours)
        try:
            link = socket.create_connection((hop.address, hop.port), CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise self._unreachable(hop, getattr(error, "strerror", None) or error) from None
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Turns a keep-alive that nobody acknowledges into a broken connection.
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
        return self._opened.enter_context(link)

    def _forward(self, hop: Hop) -> paramiko.Channel:
        try:
            return self._transport.open_channel(
                "direct-tcpip", (hop.address, hop.port), ("127.0.0.1", 0), timeout=HANDSHAKE_SECONDS
            )
        except BROKEN as error:
            cause = errors.printable(str(getattr(error, "text", error)))
            raise self._unreachable(hop, f"from the jump host: {cause}") from None

    def _unreachable(self, hop: Hop, cause: object) -> errors.UnreachableError:
        return errors.UnreachableError(
            self.host.name,
            f"cannot reach {hop} ({cause}); check the address, and that the server is up",
        )


def _hang_up(transport: paramiko.Transport) -> None:
    with contextlib.suppress(*BROKEN):
        transport.close()


@contextlib.contextmanager
def _closing_after(seconds: float, channel: paramiko.Channel) -> Iterator[None]:
    """Paramiko waits for the answer to a request with no timeout of its own."""
    timer = threading.Timer(seconds, channel.close)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
