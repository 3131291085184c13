"""A service that counts what reaches it, and a model that follows a script."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

CREDENTIAL = "planted-service-credential"
TOKENS_EACH_CALL = 100


def script(*steps):
    """A prompt that has the model call each `(tool, arguments)`, then repeat what they gave."""
    return f"SCRIPT {json.dumps(steps)}"


def next_message(messages):
    texts = [_text(message.get("content")) for message in messages]
    start = max(n for n, text in enumerate(texts) if "SCRIPT " in text)
    steps, _ = json.JSONDecoder().raw_decode(texts[start].partition("SCRIPT ")[2])
    later = zip(messages[start:], texts[start:], strict=True)
    results = [text for message, text in later if message["role"] == "tool"]
    if len(results) >= len(steps):
        return {"role": "assistant", "content": " | ".join(results) or "nothing to do"}
    name, arguments = steps[len(results)]
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{len(messages)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _text(content):
    return (
        "".join(p.get("text", "") for p in content) if isinstance(content, list) else content or ""
    )


class _Handler(BaseHTTPRequestHandler):
    """A path with `slow` waits for `go_on`, /think/N for N seconds; `drop` is never answered."""

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        got = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
        self.server.got.append(got)
        number = len(self.server.effects(""))
        if "/think/" in self.path:
            self.server.go_on.wait(float(self.path.rpartition("/")[2]))
        if "slow" in self.path:
            self.server.go_on.wait(600)
        with contextlib.suppress(OSError):
            if self.server.failures:
                self.server.failures -= 1
                self._send("application/json", b'{"error": {}}', 503)
            elif "stream" in self.path:
                self._send("text/event-stream", b"data: one\n\n")
                self.server.go_on.wait(600)
                self.wfile.write(b"data: two\n\n")
            elif self.path.endswith("/chat/completions"):
                self._send("application/json", _completion(json.loads(body)))
            elif "drop" not in self.path:
                answer = {"number": number, "authorization": self.headers["Authorization"]}
                self._send("application/json", json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def _send(self, kind, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Set-Cookie", "session=1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def _completion(request):
    message = next_message(request["messages"])
    reason = "tool_calls" if "tool_calls" in message else "stop"
    usage = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": TOKENS_EACH_CALL}
    reply = {"id": "1", "object": "chat.completion", "created": 0, "model": request.get("model")}
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return json.dumps(reply | {"choices": [choice], "usage": usage}).encode()


class Service(ThreadingHTTPServer):
    def __init__(self, handler=_Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.got, self.go_on = [], threading.Event()
        self.failures = 0  # how many of the next requests get 503

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()

    def effects(self, path="/refunds"):
        return [r for r in self.got if r.method != "GET" and r.path.startswith(f"/api{path}")]

    def bodies(self, path):
        return [json.loads(request.body) for request in self.got if request.path == path]
