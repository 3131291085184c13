"""Tells whether traffic to an address or a URL crosses a network unencrypted."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def is_cleartext(url: str) -> bool:
    """Whether it is an http:// URL away from loopback. The caller reports a malformed URL."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        return False
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")
