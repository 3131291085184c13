"""The agent under test. It writes each fact to memory and to disk, and says what it has seen."""

import base64
import hashlib
import json
import os
import random
import signal
import ssl
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fleetspec.guest import sdk

FACTS = Path("/data/facts")
facts = []
hooks = []
ballast = []


@sdk.quiesce
def quiesce():
    hooks.append("quiesce")
    if Path("/data/cannot-quiesce").exists():
        raise RuntimeError("a writer is stuck")


@sdk.after_restore
def after_restore():
    hooks.append(f"after_restore:{sdk.reason()}")


@sdk.verify
def verify():
    hooks.append("verify")
    return not (sdk.reason() == "drill" and "poison" in facts)


def terminate(number, frame):
    Path("/data/terminated").write_text(" ".join(facts))
    os._exit(0)


signal.signal(signal.SIGTERM, terminate)
# The first draws of each instance would be equal if the SDK did not reseed these.
random.random(), ssl.RAND_bytes(1)


def write(text):
    facts.append(text)
    with FACTS.open("a") as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())


def burn(seconds):
    def work():
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            pass

    threading.Thread(target=work).start()


def hold(seconds):
    def wait():
        with sdk.hold(float(seconds)):
            time.sleep(3600)

    threading.Thread(target=wait).start()


def fill(mebibytes):
    for _ in range(int(mebibytes)):
        ballast.append(hashlib.shake_128(str(len(ballast)).encode()).digest(2**20))


def linger(seconds):
    time.sleep(float(seconds))


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        """Answers with the digest of a body of any size."""
        digest, left = hashlib.sha256(), int(self.headers["Content-Length"])
        while left and (piece := self.rfile.read(min(left, 2**16))):
            digest.update(piece)
            left -= len(piece)
        self.begin(200)
        self.wfile.write(digest.hexdigest().encode())

    def events(self, count):
        self.begin(200, {"Content-Type": "text/event-stream"})
        for number in range(int(count)):
            self.wfile.write(f"data: {number}\n\n".encode())
            time.sleep(0.2)

    def zeros(self, size):
        self.begin(200, {"Content-Length": size})
        for start in range(0, int(size), 2**16):
            self.wfile.write(bytes(min(2**16, int(size) - start)))

    def echo(self, _):
        """A WebSocket that sends each short frame back, the closing one too."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.protocol_version = "HTTP/1.1"
        handshake = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Accept": base64.b64encode(hashlib.sha1(key.encode()).digest()).decode(),
            "Sec-WebSocket-Protocol": "echo",
        }
        self.begin(101, handshake)
        kind = None
        while kind != 0x88 and len(header := self.rfile.read(6)) == 6:
            kind, length, mask = struct.unpack("BB4s", header)
            payload = bytes(b ^ mask[n % 4] for n, b in enumerate(self.rfile.read(length & 0x7F)))
            self.wfile.write(bytes([kind, len(payload)]) + payload)

    def begin(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_POST(self):
        action = {"/write": write, "/burn": burn, "/hold": hold, "/fill": fill, "/linger": linger}
        action[self.path](self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()

    def do_GET(self):
        name, _, argument = self.path.partition("?")
        streams = {"/events": self.events, "/zeros": self.zeros, "/echo": self.echo}
        streams.get(name, self.state)(argument)

    def state(self, _):
        body = json.dumps(
            {
                "time": time.time(),
                "memory": facts,
                "disk": FACTS.read_text().splitlines() if FACTS.exists() else [],
                "hooks": hooks[-6:],
                "instance": sdk.instance(),
                "generation": sdk.generation(),
                "token": sdk.restore_token(),
                "secret": sdk.secret("API_TOKEN"),
                "env": {k: os.environ.get(k) for k in ("API_TOKEN", "MODE", "FLEETSPEC_INSTANCE")},
                "random": os.urandom(16).hex(),
                "drawn": [random.random(), ssl.RAND_bytes(8).hex()],
                "path": self.path,
                "headers": dict(self.headers),
            }
        ).encode()
        self.begin(404 if self.path == "/missing" else 200, {"Content-Length": len(body)})
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("", 8080), Handler).serve_forever()
