"""A lab host's ingress, and an application that calls it over TLS."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess
import urllib.request

from tests.support import certificates
from tests.support.ports import free_port
from tests.support.waiting import eventually

PORT, METRICS_PORT = 8443, 9464
_CALLERS = ("web", "web-next", "kiosk", "other", "backend", "viewer")
TOKENS = {name: f"planted-client-token-5f2c9a71-{name}" for name in _CALLERS}


def declare(lab, fleet):
    """Add the ingress with TLS, the metrics page, a viewer, and clients of two tenants."""
    secrets = lab.directory / "secrets"
    if not (secrets / "tls-cert").exists():
        for name, content in zip(("tls-cert", "tls-key"), certificates.issue(), strict=True):
            (secrets / name).write_bytes(content)
    for name, value in TOKENS.items():
        (secrets / f"client-{name}").write_text(f"{value}\n")
    tls = {"cert": {"file": "secrets/tls-cert"}, "key": {"file": "secrets/tls-key"}}
    fleet["ingress"] = {"port": PORT, "tls": tls}
    fleet["metrics"] = {"port": METRICS_PORT}
    fleet["operators"] = {"on-call": {"role": "viewer", "token": token("viewer")}}
    fleet["tenants"]["demo"]["clients"] = {
        "web": {"tokens": [token("web"), token("web-next")]},
        "backend": {"tokens": token("backend"), "scopes": ["call", "read", "manage", "workspace"]},
    }
    if "other" in fleet["tenants"]:
        fleet["tenants"]["other"]["clients"] = {"app": {"tokens": token("other")}}


def token(name):
    return {"file": f"secrets/client-{name}"}


class Application:
    def __init__(self, lab):
        self.port, self.metrics_port = free_port(), free_port()
        self.trust = ssl.create_default_context(cafile=lab.directory / "secrets/tls-cert")

    def send(self, address, path="/", body=None, method=None, client="web"):
        line = http.client.HTTPSConnection("127.0.0.1", self.port, context=self.trust, timeout=600)
        headers = {"Authorization": f"Bearer {TOKENS[client]}", "Connection": "close"}
        method = method or ("GET" if body is None else "POST")
        line.request(method, f"/v1/agents/{address}/-{path}", body, headers)
        return line.getresponse()

    def ask(self, *args, status=200, **options):
        with self.send(*args, **options) as reply:
            answer = reply.read()
        assert reply.status == status, answer
        return json.loads(answer)

    def metrics(self):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics") as page:
            return page.read().decode()


@contextlib.contextmanager
def connected(lab, host=None):
    app = Application(lab)
    forwards = [f"-L{app.port}:127.0.0.1:{PORT}", f"-L{app.metrics_port}:127.0.0.1:{METRICS_PORT}"]
    command = ["ssh", "-F", lab.ssh_config, "-S", "none", "-N", *forwards, host or lab.hosts[0]]

    def forwarding():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", app.metrics_port)) == 0

    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as tunnel:
        try:
            eventually(forwarding, 60)
            yield app
        finally:
            tunnel.terminate()
