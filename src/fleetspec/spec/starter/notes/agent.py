"""A notebook served over HTTP. POST appends its body as a note; every request lists the notes.

`served` lives only in memory and the notes only on disk, so a reply shows whether both survived.
"""

import http.server
import json
import os
import pathlib

NOTEBOOK = pathlib.Path("/data/notes.txt")


def fsync(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Notebook(http.server.BaseHTTPRequestHandler):
    served = 0

    def do_GET(self) -> None:
        Notebook.served += 1
        try:
            notes = NOTEBOOK.read_bytes().decode(errors="replace").splitlines()
        except FileNotFoundError:
            notes = []
        reply = json.dumps({"served": Notebook.served, "pid": os.getpid(), "notes": notes})
        self.send_response(http.HTTPStatus.OK)
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply.encode("ascii"))

    def do_POST(self) -> None:
        length = int(self.headers["Content-Length"] or 0)
        with open(NOTEBOOK, "ab") as notebook:
            notebook.write(self.rfile.read(length) + b"\n")
        # The reply says that the note is saved, so it must first be safe from a power cut.
        fsync(NOTEBOOK)
        fsync(NOTEBOOK.parent)
        self.do_GET()


if __name__ == "__main__":
    http.server.HTTPServer(("0.0.0.0", 8080), Notebook).serve_forever()
