"""A web server on loopback, to download from."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def serving(pages):
    """Serve bytes by path. Yields the site's `url`, and the `requests` that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in pages else 404)
            self.send_header("Content-Length", str(len(pages.get(self.path, b""))))
            self.end_headers()
            self.wfile.write(pages.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
