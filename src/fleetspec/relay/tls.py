"""TLS contexts from keys that are only in memory."""

import contextlib
import functools
import os
import ssl
from collections.abc import Iterator


def for_applications(chain: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    return with_certificate(context, chain, key)


def for_peers(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


@functools.lru_cache(maxsize=1024)
def trusting(certificate: bytes) -> ssl.SSLContext:
    """Return a client's context that accepts only this certificate of a peer."""
    context = for_peers(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=certificate.decode())
    return context


def with_certificate(context: ssl.SSLContext, chain: bytes, key: bytes) -> ssl.SSLContext:
    with _as_file(chain) as chain_file, _as_file(key) as key_file:
        context.load_cert_chain(chain_file, key_file, password=b"")  # or OpenSSL would prompt
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    with open(os.memfd_create("tls"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/self/fd/{file.fileno()}"
