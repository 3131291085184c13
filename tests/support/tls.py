"""TLS in front of a server on loopback, by socat, with a certificate that nobody trusts yet."""

import contextlib
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import aiohttp.connector

from tests.support import certificates
from tests.support.ports import free_port
from tests.support.waiting import eventually


class Authority:
    def __init__(self, directory):
        self.certificate, self.key = directory / "trusted.pem", directory / "trusted.key"
        for path, content in zip((self.certificate, self.key), certificates.issue(), strict=True):
            path.write_bytes(content)

    @contextlib.contextmanager
    def fronting(self, url):
        """Gives that URL with an `s` on its scheme, and the port where TLS is spoken."""
        plain, port = urlsplit(url), free_port()
        files = f"cert={self.certificate},key={self.key}"
        listen = f"OPENSSL-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,verify=0,{files}"
        command = ["socat", listen, f"TCP:127.0.0.1:{plain.port}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as front:
            try:
                eventually(lambda: _listens(port))
                yield url.replace("://", "s://").replace(f":{plain.port}", f":{port}")
            finally:
                front.terminate()

    def install(self, monkeypatch):
        """As a host's own authority is, for what starts afterwards."""
        monkeypatch.setenv("SSL_CERT_FILE", str(self.certificate))
        # aiohttp reads the system's authorities when it is imported.
        context = ssl.create_default_context()
        monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", context)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
