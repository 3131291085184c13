"""The agent under test. It writes each fact to memory and to disk, and says what it has seen."""

import hashlib
import json
import os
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
    def do_POST(self):
        action = {"/write": write, "/burn": burn, "/hold": hold, "/fill": fill, "/linger": linger}
        action[self.path](self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.do_GET()

    def do_GET(self):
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
                "path": self.path,
            }
        ).encode()
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("", 8080), Handler).serve_forever()
