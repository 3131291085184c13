"""Two small agents that are built from source, in numbered versions, and a mock model."""

import contextlib
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

from tests.support import oci
from tests.support.lab import AGENTS
from tests.support.oci import directory, entry, symlink

BUSYBOX = Path("/bin/busybox")  # of busybox-static
UID = GID = 1234
FACTS = "/cgi-bin/facts"


def busybox_layer(*more):
    applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    users = f"root:x:0:0::/root:/bin/sh\napp:x:{UID}:{GID}::/home/app:/bin/sh\n"
    return oci.tar_of(
        entry("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("etc/passwd", users.encode()),
        entry("etc/group", f"root:x:0:\napp:x:{GID}:\n".encode()),
        directory("home/app", uid=UID, gid=GID),
        directory("tmp", mode=0o1777),
        *more,
    )


def push_base(registry, *more):
    return registry.push("base:1", oci.archive_of(busybox_layer(*more), Env=["PATH=/bin"]))


def source(lab, kind, version, broken=False):
    """Write a version of `boxed` or `node` into the fleet, and return its folder."""
    folder = lab.directory / f"{kind}-{version}"
    shutil.copytree(AGENTS / kind, folder, dirs_exist_ok=True)
    (folder / "version").write_text(str(version))
    if broken:
        (folder / "broken").touch()
    return f"./{folder.name}"


def boxed_image(lab, base, version, broken=False, **settings):
    (lab.directory / "secrets/registry").write_text(oci.PASSWORD)
    return {
        "build": {"context": source(lab, "boxed", version, broken), "args": {"BASE": base}},
        "registry": {"username": oci.USER, "password": {"file": "secrets/registry"}},
        **settings,
    }


def node_image(lab, version, broken=False):
    folder = source(lab, "node", version, broken)
    recipe = {"packages": ["bubblewrap", "procps"], "npm": folder, "copy": {folder: "/app"}}
    settings = {"command": ["node", "server.js"], "workdir": "/app", "env": {"PORT": "8080"}}
    return {"debian": recipe, **settings}


@contextlib.contextmanager
def model():
    """Yield the URL of a model that streams its system prompt back, word by word."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.headers["Authorization"] else 401)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for word in asked["messages"][0]["content"].split():
                event = json.dumps({"choices": [{"delta": {"content": f"{word} "}}]})
                self.wfile.write(f"data: {event}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
