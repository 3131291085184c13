"""Answers the host's requests, each connection in a thread of its own."""

import contextlib
import os
import resource
import socket
import threading
import time
from typing import NoReturn, cast

from fleetspec.guest.image import User
from fleetspec.guest.workspace import commands, context
from fleetspec.guest.workspace.commands import Command
from fleetspec.guest.workspace.errors import Refusal, refusal_of
from fleetspec.guest.workspace.files import Files
from fleetspec.guest.workspace.frames import Line, Message
from fleetspec.guest.workspace.launcher import HOLDS
from fleetspec.guest.workspace.ports import Connection
from fleetspec.guest.workspace.sessions import Session, Sessions
from fleetspec.guest.workspace.watches import Watch

_FILE_OPERATIONS = ("stat", "list", "make_directory", "make_link", "move", "remove", "get", "put")
_GUARDED_START_SECONDS, _START_SECONDS = 2.0, 60.0
_SILENT_SECONDS = 30  # After a sleep, the host's end of a connection is gone without a word.


def serve(listener: socket.socket, host: str, directory: int) -> NoReturn:
    """Only `host` is served, so that no process of the agent's becomes root through this."""
    os.umask(0o022)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(directory, listener.getsockname()[0])
    while True:
        try:
            connection, (peer, _) = listener.accept()
            if peer == host:
                threading.Thread(target=server.converse, args=(connection,), daemon=True).start()
            else:
                connection.close()
        except (OSError, RuntimeError):  # out of descriptors or threads, for now
            time.sleep(0.1)


class _Server:
    def __init__(self, directory: int, address: str) -> None:
        self._directory, self._address, self._sessions = directory, address, Sessions()
        self._holds_lock = threading.Lock()
        self._holds = os.open(f"{HOLDS}.new", os.O_WRONLY | os.O_CREAT, dir_fd=directory)
        self._count_holds()
        os.rename(f"{HOLDS}.new", HOLDS, src_dir_fd=directory, dst_dir_fd=directory)

    def converse(self, connection: socket.socket) -> None:
        line = Line(connection)
        with contextlib.suppress(EOFError, ValueError, OSError), connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_SECONDS)
            while True:
                request, data = line.receive()
                try:
                    self._answer(request, data, line)
                except EOFError:
                    raise
                except Exception as error:
                    refusal = refusal_of(error, request.get("path"))
                    line.send({"error": {"code": refusal.code, "message": str(refusal)}})
                    return _drain(connection)

    def _answer(self, request: Message, data: bytes, line: Line) -> None:
        operation, settings = request["op"], context.read_settings(self._directory)
        if operation == "read":
            session, wait = self._find(request), request["wait"]
            batch, output = session.read(request["cursor"], settings["lineage"], wait=wait)
            return line.send({"result": batch}, output)
        if operation not in _FILE_OPERATIONS:
            return line.send({"result": self._carry_out(request, data, settings)})
        given = context.of(request, settings)
        context.act_as(given.user)
        try:
            result = getattr(Files(request, given, line), operation)()
        finally:
            context.act_as(User())
        return None if result is None else line.send({"result": result})

    def _carry_out(self, request: Message, data: bytes, settings: Message) -> Message:
        match request["op"]:
            case "start" | "watch" | "connect":
                return self._open(request, settings).describe()
            case "processes":
                return {"processes": [s.describe() for s in self._sessions.of_kind("process")]}
            case "describe":
                return self._find(request).describe()
            case "input":
                self._find(request).accept(data, request["offset"], close=request["close"])
            case "signal":
                cast(Command, self._find(request)).send_signal(request["signal"])
            case "resize":
                cast(Command, self._find(request)).resize(request)
            case "detach":
                if (session := self._find(request)).is_background or request["force"]:
                    session.detach()
            case "forget":
                self._sessions.forget(self._find(request))
            case unknown:
                message = f"the instance's guest lacks `{unknown}`; run `fleetspec agent upgrade`"
                raise Refusal("invalid", message)
        return {}

    def _find(self, request: Message) -> Session:
        return self._sessions.find(request.get("kind", "process"), request["id"])

    def _open(self, request: Message, settings: Message) -> Session:
        given, operation = context.of(request, settings), request["op"]
        session: Session
        if operation == "start":
            session = Command(request, given, self._count_holds)
        elif operation == "watch":
            session = Watch(request, given.path(request["path"]))
        else:
            session = Connection(request["id"])
        if (earlier := self._sessions.add(session)) is not session:
            return earlier
        try:
            match session:
                case Command():
                    session.start(_GUARDED_START_SECONDS if given.is_guarded else _START_SECONDS)
                case Watch():
                    session.open()
                case Connection():
                    session.open(request["port"], self._address, is_guarded=given.is_guarded)
        except Exception:
            self._sessions.forget(session)
            raise
        return session

    def _count_holds(self) -> None:
        with self._holds_lock:
            os.pwrite(self._holds, b"%8d" % commands.count_holds(self._sessions), 0)


def _drain(connection: socket.socket) -> None:
    """A close with unread data would reset the host before it has read the refusal."""
    connection.shutdown(socket.SHUT_WR)
    while connection.recv(2**16):
        pass
