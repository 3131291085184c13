"""What the examples share: two tools, the model's address, and a small server."""

import asyncio
import inspect
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

DATA = Path(os.environ.get("DATA", "/data"))
MODEL = os.environ.get("MODEL", "gpt-4o")
# The host adds the real key.
ENDPOINT = {"base_url": os.environ["FLEETSPEC_SERVICE_MODEL_URL"], "api_key": "unused"}


def fsync(path: Path) -> None:
    """A tool reports a change only once a power cut cannot undo it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(name: str, text: str) -> str:
    """Write a note."""
    note = DATA / Path(name).name
    note.write_text(text)
    fsync(note)
    fsync(DATA)
    return f"wrote {name}"


def delete_file(name: str) -> str:
    """Delete a note."""
    (DATA / Path(name).name).unlink()
    fsync(DATA)
    return f"deleted {name}"


def serve(reply):
    """Answers each POST with `reply(body)`, one at a time."""
    loop = asyncio.new_event_loop()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = reply(self.rfile.read(int(self.headers["Content-Length"])).decode())
            text = loop.run_until_complete(text) if inspect.isawaitable(text) else text
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

    HTTPServer((os.environ.get("HOST", ""), int(os.environ["PORT"])), Handler).serve_forever()
