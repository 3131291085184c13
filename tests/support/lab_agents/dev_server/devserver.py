"""A development server on loopback: `python3 -m devserver PORT`.

It counts its requests, stores and serves one file, and echoes a WebSocket's short frames.
"""

import base64
import hashlib
import itertools
import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

counter = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/echo":
            return self.echo()
        self.send_response(200)
        if self.path == "/file":
            self.send_header("Content-Length", os.path.getsize("stored"))
            self.end_headers()
            with open("stored", "rb") as file:
                return self.connection.sendfile(file)
        self.end_headers()
        said = {"pid": os.getpid(), "served": next(counter), "path": self.path}
        return self.wfile.write(json.dumps({**said, "headers": dict(self.headers)}).encode())

    def do_PUT(self):
        left = int(self.headers["Content-Length"])
        with open("stored.new", "wb") as file:
            while left and (piece := self.rfile.read(min(left, 2**18))):
                left -= file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        shutil.move("stored.new", "stored")
        self.send_response(204)
        self.end_headers()

    def echo(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.protocol_version = "HTTP/1.1"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        accepted = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.send_header("Sec-WebSocket-Accept", accepted.decode())
        self.end_headers()
        while head := self.rfile.read(2):
            mask, length = self.rfile.read(4), head[1] & 0x7F
            payload = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([head[0], length]) + payload)

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer((os.environ.get("ADDRESS", "127.0.0.1"), int(sys.argv[1])), Handler)
print("listening on", server.server_port, flush=True)
server.serve_forever()
