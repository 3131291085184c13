"""The certificates of the ingress. No error here quotes a file, since one of them is a key."""

import datetime
import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec.contract import layout
from fleetspec.contract.ingress import Identity
from fleetspec.relay import tls
from fleetspec.scheduler.snapshots.keys import derive
from fleetspec.scheduler.system.errors import OperationError


@dataclass(frozen=True)
class Certificate:
    chain_and_key: tuple[bytes, bytes] = field(repr=False)
    expires: float


def load(release: Path) -> Certificate:
    from cryptography import x509  # It takes some MiB, which a host without TLS saves.

    chain, key = ((release / f).read_bytes() for f in (layout.TLS_CERT_FILE, layout.TLS_KEY_FILE))
    try:
        leaf = x509.load_pem_x509_certificates(chain)[0]
    except (ValueError, x509.InvalidVersion):
        message = "`ingress.tls.cert` is not a certificate; give the chain in PEM, the host's first"
        raise OperationError("invalid", message) from None
    try:
        tls.for_applications(chain, key)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            message = "`ingress.tls.key` is not the key of `ingress.tls.cert`; give a matching pair"
        elif error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            message = f"`ingress.tls.cert` is too weak ({error.reason}); have a new one issued"
        else:
            message = "`ingress.tls.key` is not a private key; give it in PEM, with no passphrase"
        raise OperationError("invalid", message) from None
    return Certificate((chain, key), leaf.not_valid_after_utc.timestamp())


@functools.lru_cache(maxsize=4096)
def peer_identity(secret: bytes) -> Identity:
    """Every host that has the secret makes the same identity."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    name = f"{derive(secret, 'peer-name').hex()[:32]}.fleetspec.invalid"
    key = Ed25519PrivateKey.from_private_bytes(derive(secret, "peer-key"))
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    validity = (datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, *validity)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, None)
    )
    return Identity(
        name=name,
        token=derive(secret, "peer-token").hex(),
        certificate=certificate.public_bytes(form.Encoding.PEM),
        key=key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()),
    )
