"""Real PostgreSQL, Redis, Valkey, Chroma, MinIO and MCP servers, for tests and benchmarks.

with Postgres() as server:
    server.url  # the operator's
    server.kill()
    server.start()  # on the same port, with the same files
"""

import base64
import contextlib
import functools
import http.client
import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.ports import free_port

OPERATOR_PASSWORD = "operator-s3cret"

_SCRIPT = Path(__file__).parents[2] / "scripts" / "store-servers"


@functools.cache
def installed():
    result = subprocess.run([_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


class _Server:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="fleetspec-store-"))
        self.port = free_port()
        self.process = None
        self.identity = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    @property
    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def start(self):
        with open(self.directory / "log", "ab") as log:
            self.process = subprocess.Popen(
                self._command(), stdout=log, stderr=log, cwd=self.directory, **self.identity
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-2000:]
            time.sleep(0.02)

    def kill(self):
        """As a crash does: it saves nothing."""
        if self.process:
            self.process.send_signal(self._CRASH)
            self.process.send_signal(signal.SIGCONT)
            self.process.wait()

    def stop(self):
        """Also deletes its files."""
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)


class Postgres(_Server):
    """`url` has only the rights that docs/stores.md asks for. `superuser_url` has all."""

    _CRASH = signal.SIGQUIT  # SIGKILL would leave its children and its shared memory behind

    def __init__(self, programs=None):
        super().__init__()
        self.programs = Path(programs or installed() / "main/bin")
        address = f"{OPERATOR_PASSWORD}@127.0.0.1:{self.port}/agents?sslmode=disable"
        self.url = f"postgresql://operator:{address}"
        self.superuser_url = f"postgresql://postgres:{address}"

    def start(self):
        if (self.directory / "data").exists():
            return super().start()
        (self.directory / "password").write_text(OPERATOR_PASSWORD)
        (self.directory / "password").chmod(0o644)
        subprocess.run(
            [
                self.programs / "initdb",
                *("-D", "data", "-U", "postgres", "--pwfile=password", "--auth=scram-sha-256"),
                *("--encoding=UTF8", "--no-locale", "--no-sync"),
            ],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            check=True,
            **self.identity,
        )
        super().start()
        self.sql("CREATE DATABASE agents", self.superuser_url.replace("/agents", "/postgres"))
        self.sql(
            f"CREATE ROLE operator LOGIN CREATEROLE PASSWORD '{OPERATOR_PASSWORD}';"
            "GRANT CREATE ON DATABASE agents TO operator"
        )
        if self.sql("SELECT name FROM pg_available_extensions WHERE name = 'vector'"):
            self.sql("CREATE EXTENSION vector")
        return None

    def reconfigure(self, *rules, authority=None):
        """Restart with these lines as pg_hba.conf, and with TLS if an `Authority` is given."""
        data = self.directory / "data"
        if authority:
            for source, name in ((authority.certificate, "crt"), (authority.key, "key")):
                path = shutil.copy(source, data / f"server.{name}")
                os.chown(path, self.directory.stat().st_uid, -1)
                os.chmod(path, 0o600)
        (data / "postgresql.auto.conf").write_text(f"ssl = {bool(authority)}\n")
        (data / "pg_hba.conf").write_text("\n".join([*rules, ""]))
        self.kill()
        self.start()

    def sql(self, statements, url=None):
        """What psql prints. As the superuser, unless a URL is given."""
        result = subprocess.run(
            [self.programs / "psql", "-XAtq", "-vON_ERROR_STOP=1", url or self.superuser_url],
            input=statements,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def _command(self):
        return [
            self.programs / "postgres",
            *("-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""),
            *("-c", "fsync=off", "-c", "shared_buffers=32MB"),
        ]

    def _is_ready(self):
        with contextlib.suppress(OSError):
            lines = (self.directory / "data/postmaster.pid").read_text().split()
            return lines[:1] == [str(self.process.pid)] and lines[-1] == "ready"
        return False


class Redis(_Server):
    """`flavor` is `redis` or `valkey`. Keys outlive a restart, and ACL users do not."""

    _CRASH = signal.SIGKILL

    def __init__(self, flavor="redis", program=None):
        super().__init__()
        name = {"redis": "redis/bin/redis-server", "valkey": "main/bin/valkey-server"}[flavor]
        self.program = program or installed() / name
        self.client_url = f"redis://:{OPERATOR_PASSWORD}@127.0.0.1:{self.port}/0"  # for redis-py
        self.url = f"{self.client_url}?sslmode=disable"

    def _command(self):
        return [
            self.program,
            *("--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", OPERATOR_PASSWORD),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "always"),
        ]

    def _is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as s:
            s.sendall(f"AUTH {OPERATOR_PASSWORD}\r\nPING\r\n".encode())
            answers = s.makefile("rb")
            return [answers.readline(), answers.readline()] == [b"+OK\r\n", b"+PONG\r\n"]
        return False


class Chroma(_Server):
    """The bare server, which asks for no password."""

    _CRASH = signal.SIGKILL
    DATABASES = "/tenants/default_tenant/databases"

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.identity = {}

    def call(self, method, path, content=None):
        status, answer = call_chroma(self.url, method, path, content)
        assert status < 300, answer
        return answer

    def contents(self):
        """The names of each database's collections."""
        names = [each["name"] for each in self.call("GET", self.DATABASES)]
        found = {name: self.call("GET", f"{self.DATABASES}/{name}/collections") for name in names}
        return {name: sorted(each["name"] for each in found[name]) for name in names}

    def _command(self):
        settings = (f"PYTHONPATH={installed() / 'chroma'}", "ANONYMIZED_TELEMETRY=False")
        main = "import sys, chromadb_rust_bindings as chroma; chroma.cli(sys.argv)"
        options = ("--path", "data", "--host", "127.0.0.1", "--port", str(self.port))
        return ["env", *settings, sys.executable, "-c", main, "run", *options]

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return call_chroma(self.url, "GET", "/heartbeat")[0] == 200
        return False


def call_chroma(url, method, path, content=None, headers=None):
    """Gives the status and the answer. The path is sent as it is written."""
    parts = urlsplit(url)
    login = base64.b64encode(f"{parts.username}:{parts.password}".encode()).decode()
    sent = {"Content-Type": "application/json"}
    sent |= {"Authorization": f"Basic {login}"} if parts.password else {}
    body = content if isinstance(content, bytes | None) else json.dumps(content)
    with contextlib.closing(http.client.HTTPConnection(parts.hostname, parts.port, 60)) as client:
        client.request(method, f"/api/v2{path}", body, sent | (headers or {}))
        reply = client.getresponse()
        is_json = reply.getheader("Content-Type") == "application/json"
        return reply.status, json.load(reply) if is_json else reply.read()


class ChromaFront(_Server):
    """nginx in front of Chroma. It takes the operator's password as a login or a bearer token."""

    _CRASH = signal.SIGKILL

    def __init__(self, chroma, authority=None):
        super().__init__()
        self.identity = {}
        address = f"operator:{OPERATOR_PASSWORD}@127.0.0.1:{self.port}"
        self.url = f"http://{address}?sslmode=disable"
        listen = f"listen 127.0.0.1:{self.port};"
        if authority:
            self.url = f"https://{address}?sslrootcert={authority.certificate}"
            listen = f"{listen[:-1]} ssl; ssl_certificate {authority.certificate};"
            listen += f"ssl_certificate_key {authority.key};"
        login = base64.b64encode(f"operator:{OPERATOR_PASSWORD}".encode()).decode()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.directory / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
            + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
            + f'server {{ {listen} if ($http_authorization !~ "^(Basic {login}|Bearer '
            f'{OPERATOR_PASSWORD})$") {{ return 401; }} location / {{ proxy_pass {chroma.url}; }}'
            "}}"
        )

    def _command(self):
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        return [program, "-e", "stderr", "-p", self.directory, "-c", "nginx.conf"]

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Minio(_Server):
    """With the bucket `vault`."""

    _CRASH = signal.SIGKILL
    ACCESS_KEY = "planted-access-key"

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.identity = {}
        (self.directory / "data/vault").mkdir(parents=True)

    @property
    def client(self):
        from obstore.store import S3Store

        keys = {"access_key_id": self.ACCESS_KEY, "secret_access_key": OPERATOR_PASSWORD}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store("vault", endpoint=self.url, **keys, **options)

    def objects(self):
        client = self.client
        return {o["path"]: bytes(client.get(o["path"]).bytes()) for o in client.list().collect()}

    def _command(self):
        login = (f"MINIO_ROOT_USER={self.ACCESS_KEY}", f"MINIO_ROOT_PASSWORD={OPERATOR_PASSWORD}")
        alone = ("MINIO_BROWSER=off", "MINIO_UPDATE=off", f"HOME={self.directory}")
        program = installed() / "bucket/bin/minio"
        return ["env", *login, *alone, program, "server", "--address", self.url[7:], "data"]

    def _is_ready(self):
        from obstore.exceptions import BaseError

        with contextlib.suppress(BaseError, OSError):
            self.client.put("ready", b"")
            self.client.delete("ready")
            return True
        return False


@contextlib.contextmanager
def serving(app):
    """Gives the URL of an ASGI app, such as the MCP SDK's `server.streamable_http_app()`."""
    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()
