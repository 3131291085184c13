"""When an agent without `health` counts as started."""

import contextlib
import socketserver
import threading

import pytest

from fleetspec.guest import readiness


@contextlib.contextmanager
def serving(replies):
    """Answers each method with its reply, or hangs up. Gives the port and the methods seen."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            seen.append(self.rfile.readline().partition(b" ")[0].decode())
            while self.rfile.readline().strip():
                pass
            self.wfile.write(replies.get(seen[-1], b""))

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1], seen
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [b"200 OK", b"404 Not Found", b"501 Unsupported method"])
def test_any_http_answer_will_do_and_no_get_handler_runs(status):
    with serving({"OPTIONS": b"HTTP/1.0 " + status + b"\r\n\r\n"}) as (port, seen):
        assert readiness.why_not_ready("127.0.0.1", port, None) is None
    assert seen == ["OPTIONS"]


def test_a_server_that_knows_only_get_is_asked_with_get():
    with serving({"GET": b"HTTP/1.1 426 Upgrade Required\r\n\r\n"}) as (port, _):
        assert readiness.why_not_ready("127.0.0.1", port, None) is None


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0\r\n", b"HTTP/1.1 502 Bad Gateway\r\n\r\n"])
def test_an_open_port_is_not_enough(reply):
    with serving({"OPTIONS": reply, "GET": reply}) as (port, _):
        assert f"port {port} is open, but" in readiness.why_not_ready("127.0.0.1", port, None)
