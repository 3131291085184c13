"""The part of the ingress's benchmark that runs outside the emulator. Prints JSON.

The ingress and the scheduler are real, and the VM is a fake whose traffic goes to one backend.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import socketserver
import subprocess
import sys
import time
from statistics import median
from typing import ClassVar

from fleetspec.contract import control
from fleetspec.scheduler import network
from fleetspec.scheduler.state.rows import InstanceRow
from tests.support import certificates, specs
from tests.support.live_fleet import LiveFleet, token
from tests.support.waiting import eventually

BACKEND, NGINX = 7001, 7002
BULK_BYTES = 2**29
TURNS = 7
SERVICE = """
import sys
from fleetspec.contract import layout
from fleetspec.ingress import service
layout.GUEST_ADDRESS = "127.0.0.1"
service.main("runtime", sys.argv[1])
"""
NGINX_CONFIG = """
daemon off; worker_processes auto; pid {root}/nginx.pid; events {{}}
http {{
    access_log off; client_body_temp_path {root}/body; proxy_temp_path {root}/proxy;
    keepalive_requests 1000000;
    upstream agent {{ server 127.0.0.1:{backend}; keepalive 16; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port} {ssl}; ssl_certificate {root}/CERT; ssl_certificate_key {root}/TLS;
        ssl_protocols TLSv1.3;
        location / {{
            proxy_pass http://agent; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off; client_max_body_size 0;
            proxy_buffer_size 64k; proxy_buffers 8 64k; client_body_buffer_size 64k;
        }}
    }}
}}
"""


class Backend(socketserver.StreamRequestHandler):
    """Swallows a body, and sends a bulk reply for /bulk and otherwise two bytes."""

    disable_nagle_algorithm = True

    def handle(self):
        buffer = memoryview(bytearray(2**20))
        while request := self.rfile.readline():
            head = b"".join(iter(self.rfile.readline, b"\r\n")).lower()
            left = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            while left:
                left -= self.rfile.readinto1(buffer[:left])
            if request.startswith(b"GET /bulk"):
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % BULK_BYTES)
                for _ in range(BULK_BYTES // len(buffer)):
                    self.wfile.write(buffer)
            else:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
            if b"connection: close" in head:
                return


class Fleet(LiveFleet):
    pem: ClassVar = dict(zip(("CERT", "TLS"), certificates.issue(), strict=True))

    def namespace(self, machine):
        namespace = network.Namespace.of_process(os.getpid())
        namespace.machine = machine
        return namespace

    def secret(self, variable):
        return self.pem.get(variable) or super().secret(variable)


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def fleet_with_ingress(*, tls=False):
    client = {"tokens": {"env": "WEB"}, "scopes": ["call", "read"], "rate": 10**6}
    agents = {"clerk": {}, "notes": {"per_user": {"max": 20_000}}}
    pair = {"cert": {"env": "CERT"}, "key": {"env": "TLS"}}
    spec = specs.document(agents, tenant={"clients": {"web": client}})
    spec |= {"ingress": {"tls": pair} if tls else {}, "storage": {"overcommit": 1000}}
    with Fleet(spec, with_workers=False, agent_port=BACKEND) as fleet:
        fleet.root.chmod(0o711)
        with running(sys.executable, "-c", SERVICE, fleet.host.link_path):
            fleet.host.call(control.CHECK_INGRESS)
            yield fleet


def curl(fleet, url, *options):
    """Return the median seconds of the URL's requests, which share a connection."""
    command = ["curl", "-sSf", "--cacert", fleet.root / "CERT", "-o", "/dev/null", "-H", "Expect:"]
    command += ["-H", f"Authorization: Bearer {token('WEB')}", "-w", "%{time_total}\n"]
    return median(map(float, subprocess.check_output([*command, *options, url]).split()))


def beside_nginx(*, tls):
    with fleet_with_ingress(tls=tls) as fleet:
        root, scheme = fleet.root, "https" if tls else "http"
        for name, content in fleet.pem.items():
            (root / name).write_bytes(content)
        settings = {"root": root, "backend": BACKEND, "port": NGINX, "ssl": "ssl" * tls}
        (root / "nginx.conf").write_text(NGINX_CONFIG.format(**settings))
        with (root / "bulk").open("wb") as bulk:
            bulk.truncate(BULK_BYTES)
        urls = {
            "direct": f"http://127.0.0.1:{BACKEND}",
            "nginx": f"{scheme}://127.0.0.1:{NGINX}",
            "ingress": f"{scheme}://127.0.0.1:{fleet.port}/v1/agents/sales/clerk/-",
        }
        kinds = {
            "down": ("/bulk",),
            "up": ("/up", "-T", root / "bulk"),
            "small": ("/small?[1-2000]",),
            "spaced": ("/small?[1-10]", "--rate", "10/s"),
        }
        samples = {(kind, name): [] for kind in kinds for name in urls}
        with running("nginx", "-e", "stderr", "-c", root / "nginx.conf"):
            eventually(lambda: socket.socket().connect_ex(("127.0.0.1", NGINX)) == 0)
            for _ in range(TURNS):
                for (kind, name), own in samples.items():
                    own.append(curl(fleet, urls[name] + kinds[kind][0], *kinds[kind][1:]))
    seconds = {key: median(own) for key, own in samples.items()}

    def added(kind):
        own, theirs = (seconds[kind, n] - seconds[kind, "direct"] for n in ("ingress", "nginx"))
        return round(own / theirs, 2)

    bulk = min(seconds[kind, "nginx"] / seconds[kind, "ingress"] for kind in ("down", "up"))
    return {
        "bulk_over_nginx": round(bulk, 2),
        "added_latency_over_nginx": added("small"),
        "added_latency_over_nginx_spaced": added("spaced"),
        "milliseconds": {" ".join(key): round(own * 1000, 3) for key, own in seconds.items()},
    }


def list_growth():
    def row(number):
        fields = {"id": f"{number:016x}", "key": f"user-{number}", "uid": number}
        return InstanceRow(
            tenant="sales", agent="notes", tenant_key="", created=0, since=0, **fields
        )

    def page_seconds(fleet):
        began = time.perf_counter()
        assert len(fleet.ok("GET", "/instances?agent=notes")["instances"]) == 100
        return time.perf_counter() - began

    with fleet_with_ingress() as few, fleet_with_ingress() as many:
        for fleet, count in ((few, 100), (many, 10_000)):
            fleet.host.loop.do(fleet.host.manager.database.save(*map(row, range(count))))
        small, large = zip(
            *((page_seconds(few), page_seconds(many)) for _ in range(200)), strict=True
        )
    return {"list_growth": round(median(large) / median(small), 2)}


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = socketserver.ThreadingTCPServer(("127.0.0.1", BACKEND), Backend)
    multiprocessing.Process(target=server.serve_forever, daemon=True).start()
    print(json.dumps(beside_nginx(tls=False) | {"tls": beside_nginx(tls=True)} | list_growth()))
