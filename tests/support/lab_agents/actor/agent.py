"""An agent that calls services and runs gated tools when it is told to."""

import http.client
import json
import os
import socket
import threading
import time
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import graph

from fleetspec.guest import gate, sdk

FACTS = Path("/data/facts")
HAS_LOG = "FLEETSPEC_WRITE_LOG" in os.environ
answers, remembered, writing = {}, [], threading.Lock()
connections = {}
mcp_headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


def call(method, path, body=None, service="BILLING", key=None, multipart=False, name=None):
    url = urllib.parse.urlsplit(os.environ[f"FLEETSPEC_SERVICE_{service}_URL"])
    connection, began = http.client.HTTPConnection(url.netloc), time.time()
    content, kind = None if body is None else json.dumps(body), "application/json"
    if multipart:
        content, kind = form(body)
    headers = {"Content-Type": kind} | ({"Idempotency-Key": key} if key else {})
    if name:
        connections[name] = connection
    connection.request(method, url.path + path, content, headers)
    reply = connection.getresponse()
    return {"status": reply.status, "body": json.load(reply), "seconds": time.time() - began}


def form(fields):
    """With a new boundary each time, as HTTP clients draw one."""
    boundary = os.urandom(16).hex()
    parts = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'
        for name, value in fields.items()
    )
    return f"{''.join(parts)}--{boundary}--\r\n", f"multipart/form-data; boundary={boundary}"


def begin(name, retry=False, **request):
    """The answer is in `answers` later. With `retry` it asks twice, as if a reply were lost."""

    def work():
        try:
            answer = call(name=name, **request)
            answers[name] = call(name=name, **request) | {"first": answer} if retry else answer
        except ConnectionError:
            answers[name] = {"status": "hung_up"}

    answers[name] = None
    threading.Thread(target=work).start()


def hang_up(name):
    if answers[name] is None:
        connections[name].sock.shutdown(socket.SHUT_RDWR)


def tool(name, path):
    try:
        return gate.run(name, {"path": path}, lambda: Path(path).write_text(name))
    except gate.NotRun as refusal:
        return str(refusal)


def begin_tool(name, path):
    threading.Thread(target=lambda: answers.update({name: tool(name, path)})).start()


def mcp(method, params=None, **id):
    body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params or {}, **id}).encode()
    request = urllib.request.Request(os.environ["FLEETSPEC_SERVICE_SEARCH_URL"], body, mcp_headers)
    return urllib.request.urlopen(request)


def search(name):
    """It begins one session, and never another."""
    if "Mcp-Session-Id" not in mcp_headers:
        client = {"name": "actor", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        mcp_headers["Mcp-Session-Id"] = mcp("initialize", hello, id=0).headers["Mcp-Session-Id"]
        mcp("notifications/initialized")
    return mcp("tools/call", {"name": "search", "arguments": {"name": name}}, id=1).read().decode()


def write(fact):
    with writing:
        if HAS_LOG:
            sdk.append(fact)
        remember(fact)


def remember(fact):
    with FACTS.open("a") as file:
        remembered.append(fact)
        print(fact, file=file, flush=True)
        os.fsync(file.fileno())


def redo(logged):
    with writing:
        if logged.entry not in remembered:
            remember(logged.entry)


def play(steps):
    """One turn of a trace. Its open request is what keeps it busy while it works."""
    for state, seconds in steps:
        if state == "working":
            time.sleep(seconds)
        else:
            assert call("GET", f"/think/{seconds:.3f}", service="MODEL")["status"] == 200


def facts():
    with writing:
        return {"memory": remembered.copy(), "disk": FACTS.read_text().split()}


ROUTES = {f"/{r.__name__}": r for r in (call, begin, tool, begin_tool, search, gate.undone)}
ROUTES |= {"/write": write, "/facts": facts, "/play": play, "/hang_up": hang_up}
ROUTES["/generation"] = sdk.generation
ROUTES["/"] = lambda: answers
# When asked, since LangGraph takes minutes to load under emulation.
ROUTES["/load"] = lambda: ROUTES.update({"/chat": graph.build(call)})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        content = json.dumps(ROUTES[self.path](**asked)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST


if __name__ == "__main__":
    if HAS_LOG:
        sdk.replay(redo)
    ThreadingHTTPServer(("", 8080), Handler).serve_forever()
