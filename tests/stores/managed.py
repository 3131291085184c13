"""A TLS proxy that makes a real PostgreSQL treat some statements as a managed server does."""

import contextlib
import re
import selectors
import socket
import socketserver
import ssl
import threading

from fleetspec.scheduler.stores.probe import SSL_REQUEST

NEON_ERROR = (
    'Received HTTP code 400 from control plane: {"error":"Neon only supports being given '
    'plaintext passwords"}'
)


def neon(statement):
    if b"PASSWORD 'SCRAM" not in statement:
        return statement
    return f"DO $$ BEGIN RAISE '{NEON_ERROR}' USING ERRCODE = 'XX000'; END $$\0".encode()


def supabase(statement):
    if re.search(rb"(?i)\b(TO|FROM|ROLE|BY) (CURRENT_USER|CURRENT_ROLE|SESSION_USER)", statement):
        raise ConnectionResetError("the backend crashed")
    return statement


@contextlib.contextmanager
def proxied(server, authority, rewrite):
    """Yields the operator's URL. `rewrite` gets the text of each simple query."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority.certificate, authority.key)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                client = self.request
                if client.recv(8, socket.MSG_PEEK | socket.MSG_WAITALL) == SSL_REQUEST:
                    client.recv(8)
                    client.sendall(b"S")
                    client = stack.enter_context(context.wrap_socket(client, server_side=True))
                backend = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                for each in (client, backend):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _relay(client, backend, rewrite)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        url = server.url.replace(f":{server.port}/", f":{proxy.server_address[1]}/")
        try:
            yield url.replace("sslmode=disable", f"sslrootcert={authority.certificate}")
        finally:
            proxy.shutdown()


def _relay(client, backend, rewrite):
    pending, start = b"", 0  # The startup message has no type byte before its length.
    selector = selectors.PollSelector()
    for each in (client, backend):
        selector.register(each, selectors.EVENT_READ)
    while True:
        for ready in (key.fileobj for key, _ in selector.select()):
            if not (data := ready.recv(1 << 16)):
                return
            if ready is backend:
                client.sendall(data)
                continue
            pending += data
            while len(pending) >= start + 4:
                end = start + int.from_bytes(pending[start : start + 4])
                if len(pending) < end:
                    break
                kind, body, pending = pending[:start], pending[start + 4 : end], pending[end:]
                body, start = rewrite(body) if kind == b"Q" else body, 1
                backend.sendall(kind + (len(body) + 4).to_bytes(4) + body)
