"""Connects to a host and runs commands on it as root, each under a deadline."""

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
from collections.abc import Sequence
from typing import IO, NamedTuple, Self

import paramiko

from fleetspec.spec import Host
from fleetspec.ssh import errors
from fleetspec.ssh.login import BROKEN, HANDSHAKE_SECONDS, log_in
from fleetspec.ssh.route import Hop, route_to

CONNECT_SECONDS = 15
SILENCE_SECONDS = 60
START_SECONDS = 60
CHUNK = 256 * 1024
MAX_STDERR = 64 * 1024
# A command prints this once it runs as root. Earlier output, from login scripts, is discarded.
STARTED = b"fleetspec-started\n"

# Paramiko logs a traceback for each failure that we report in words.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False

# sshd drops logins beyond ten unfinished ones, and many hosts may share one jump host.
_handshakes: dict[object, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(8))


class Result(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


class Command:
    """A running command's streams."""

    def __init__(self, connection: "Connection", channel: paramiko.Channel) -> None:
        self._connection = connection
        self._channel = channel
        self._unread = self._stderr = b""
        self.allow(START_SECONDS)

    def allow(self, seconds: float) -> None:
        """Set the deadline for all later reads and writes."""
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
        """Return at least one byte, or none at the end of the output."""
        data = self._unread or self._receive()
        self._unread = data[size:]
        return data[:size]

    def write(self, data: bytes) -> bool:
        """Return False if the command has stopped reading. Its status and stderr say why."""
        for start in range(0, len(data), CHUNK):
            try:
                self._channel.settimeout(self._remaining())
                self._channel.sendall(data[start : start + CHUNK])
            except TimeoutError:
                raise self._timed_out() from None
            except BROKEN:
                return False
        return True

    def finish(self) -> Result:
        """Close the command's input and wait for it to exit."""
        with contextlib.suppress(*BROKEN):
            self._channel.shutdown_write()
        stdout = b"".join(iter(self.read, b""))
        if not self._channel.status_event.wait(self._remaining()):
            raise self._timed_out()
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
            raise self._timed_out()
        return remaining

    def _timed_out(self) -> errors.DeadlineError:
        self.close()
        problem = f"no answer within {self._limit:g} s; look at the host's load, then try again"
        return errors.DeadlineError(self._connection.host.name, problem)


class Connection:
    """Connects on construction. Several threads may start commands on one connection."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._opened = contextlib.ExitStack()
        self._hops = route_to(host)
        self.user = self._hops[-1].user
        self._session_lock = threading.Lock()
        try:
            self._transports = [self._connect()]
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
        return all(transport.is_active() for transport in self._transports)

    @property
    def host_key(self) -> str:
        key = self._transports[0].get_remote_server_key()
        return f"{key.get_name()} {key.get_base64()}"

    def lost(self) -> errors.UnreachableError:
        problem = "the SSH connection broke; check the network, then try again"
        return errors.UnreachableError(self.host.name, problem)

    def start(self, argv: Sequence[str], timeout: float) -> Command:
        """Start `argv` as root. Secrets go to its input, never into `argv`."""
        words = ["sh", "-c", f'echo {STARTED.decode().strip()}; exec "$@"', "sh", *argv]
        if self.user != "root":
            words = ["sudo", "-n", *words]
        try:
            channel = self._open_session()
            # Paramiko has no timeout for the answer to an exec request.
            timer = threading.Timer(START_SECONDS, channel.close)
            timer.daemon = True
            timer.start()
            try:
                channel.exec_command(shlex.join(words))
            finally:
                timer.cancel()
        except BROKEN:
            raise self.lost() from None
        command = Command(self, channel)
        if not command.await_start():
            raise self._start_error(command.finish())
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

    def _start_error(self, result: Result) -> errors.HostError:
        said = errors.printable(result.stderr) or f"exit status {result.status}"
        if self.user == "root":
            problem = f"root cannot run commands ({said}); set `ssh.user` to one who can"
            return errors.HostError(self.host.name, problem)
        rule = f"{self.user} ALL=(ALL) NOPASSWD: ALL"
        if "must have a tty" in said:
            problem, rule = "sudo has `requiretty` set", f"Defaults:{self.user} !requiretty"
        elif "password" in said or "authentication" in said:
            problem = "sudo needs a password"
        else:
            problem = f"sudo failed ({said})"
        remedy = "install sudo" if result.status == 127 else f"add `{rule}` to sudoers"
        return errors.SudoError(
            self.host.name, f"{problem} for {self.user}; {remedy}, or set `ssh.user` to root"
        )

    def _open_session(self) -> paramiko.Channel:
        """Open a session, and log in once more if sshd's MaxSessions leaves no room for it."""
        with self._session_lock:
            for transport in self._transports:
                with contextlib.suppress(paramiko.ChannelException):
                    return transport.open_session(timeout=START_SECONDS)
            self._transports.append(self._connect())
            with contextlib.suppress(paramiko.ChannelException):
                return self._transports[-1].open_session(timeout=START_SECONDS)
        problem = "sshd refuses every session; raise `MaxSessions` in its sshd_config"
        raise errors.HostError(self.host.name, problem)

    def _connect(self) -> paramiko.Transport:
        transport = None
        for hop in self._hops:
            with _handshakes[hop.address, hop.port]:
                try:
                    link = _forward(transport, hop) if transport else self._dial(hop)
                except (*BROKEN, UnicodeError) as error:
                    said = getattr(error, "strerror", None) or getattr(error, "text", error)
                    cause = ("from the jump host: " if transport else "") + str(said)
                    raise errors.UnreachableError(
                        self.host.name,
                        f"cannot reach {hop} ({errors.printable(cause)}); "
                        "check the address, and that the server is up",
                    ) from None
                transport = log_in(self.host.name, hop, link)
            self._opened.enter_context(contextlib.suppress(*BROKEN))
            self._opened.callback(transport.close)
        assert transport
        return transport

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
        link = socket.create_connection((hop.address, hop.port), CONNECT_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Turns a keep-alive that nobody acknowledges into a broken connection.
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
        return self._opened.enter_context(link)


def _forward(jump: paramiko.Transport, hop: Hop) -> paramiko.Channel:
    target = (hop.address, hop.port)
    return jump.open_channel("direct-tcpip", target, ("127.0.0.1", 0), timeout=HANDSHAKE_SECONDS)
