"""The release's certificate. No error here quotes a file, since one of them is a key."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.scheduler.system.errors import OperationError


@dataclass(frozen=True)
class Certificate:
    context: ssl.SSLContext
    expires: float


def load(release: Path) -> Certificate:
    from cryptography import x509  # It takes some MiB, which a host without TLS saves.

    chain, key = release / layout.TLS_CERT_FILE, release / layout.TLS_KEY_FILE
    try:
        leaf = x509.load_pem_x509_certificates(chain.read_bytes())[0]
    except (ValueError, x509.InvalidVersion):
        message = "`ingress.tls.cert` is not a certificate; give the chain in PEM, the host's first"
        raise OperationError("invalid", message) from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(chain, key, password=b"")  # without one, OpenSSL would prompt
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            message = "`ingress.tls.key` is not the key of `ingress.tls.cert`; give a matching pair"
        elif error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            message = f"`ingress.tls.cert` is too weak ({error.reason}); have a new one issued"
        else:
            message = "`ingress.tls.key` is not a private key; give it in PEM, with no passphrase"
        raise OperationError("invalid", message) from None
    return Certificate(context, leaf.not_valid_after_utc.timestamp())
