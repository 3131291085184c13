"""A TCP relay on loopback to a lab host's sshd, for cutting an operator off."""

import contextlib
import queue
import socket
import threading
import time


class Relay:
    """Passes on the first `connections`. Later ones are dropped, or held in silence.

    `delay` is added to each direction, and does not limit the throughput.
    """

    def __init__(self, address, *, connections, hold=False, delay=0):
        self._delay = delay
        self.turned_away = threading.Event()
        self._address, self._left, self._hold = address, connections, hold
        self._flowing = threading.Event()
        self._flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._flowing.set()

    def freeze(self):
        """Pass on nothing more, not even a hang-up."""
        self._flowing.clear()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                if self._left == 0:
                    self.turned_away.set()
                    if not self._hold:
                        client.close()
                    continue
                self._left -= 1
                server = socket.create_connection((self._address, 22))
                self._sockets.append(server)
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        pieces = queue.Queue(256)
        threading.Thread(target=self._deliver, args=(pieces, sink), daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                pieces.put((time.monotonic() + self._delay, data))
        pieces.put(None)

    def _deliver(self, pieces, sink):
        with contextlib.suppress(OSError):
            for due, data in iter(pieces.get, None):
                time.sleep(max(0, due - time.monotonic()))
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
