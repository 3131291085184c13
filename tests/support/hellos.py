"""The first bytes that a real TLS client sends."""

import contextlib
import ssl


def client_hello(name, record_bytes=2**14):
    """OpenSSL's hello for a name, or for none, in records of at most `record_bytes`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    start, message = sent.read(5)[:3], sent.read()
    pieces = (message[at : at + record_bytes] for at in range(0, len(message), record_bytes))
    return b"".join(start + len(piece).to_bytes(2) + piece for piece in pieces)
