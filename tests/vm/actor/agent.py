"""An agent that calls services and runs gated tools when it is told to."""

import http.client
import json
import os
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fleetspec.guest import gate

answers = {}


def call(method, path, body=None, service="BILLING"):
    url = urllib.parse.urlsplit(os.environ[f"FLEETSPEC_SERVICE_{service}_URL"])
    connection, began = http.client.HTTPConnection(url.netloc), time.time()
    content = None if body is None else json.dumps(body)
    connection.request(method, url.path + path, content, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    return {"status": reply.status, "body": json.load(reply), "seconds": time.time() - began}


def begin(name, **request):
    """The answer is in `answers` later."""
    answers[name] = None
    threading.Thread(target=lambda: answers.update({name: call(**request)})).start()


def tool(name, path):
    try:
        return gate.run(name, {"path": path}, lambda: Path(path).write_text(name))
    except gate.NotRun as refusal:
        return str(refusal)


def begin_tool(name, path):
    threading.Thread(target=lambda: answers.update({name: tool(name, path)})).start()


ROUTES = {f"/{route.__name__}": route for route in (call, begin, tool, begin_tool, gate.undone)}
ROUTES["/"] = lambda: answers
if Path("/app/packages").exists():
    import graph

    ROUTES["/chat"] = graph.build(call)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        content = json.dumps(ROUTES[self.path](**asked)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST


ThreadingHTTPServer(("", 8080), Handler).serve_forever()
