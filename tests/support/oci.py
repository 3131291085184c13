"""Container images made from nothing, and Debian's registry on loopback to hold them."""

import contextlib
import gzip
import hashlib
import io
import json
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

import bcrypt

from tests.support.waiting import eventually

USER, PASSWORD = "robot", 'planted:"pass word"-7c1e'
_TYPES = "application/vnd.oci.image"


def entry(name, content=b"", kind=tarfile.REGTYPE, **fields):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.mtime = kind, len(content), 1_700_000_000
    member.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for key, value in fields.items():
        setattr(member, key, value)
    return member, content


def directory(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=target)


def tar_of(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def compressed(data, how):
    if how == "gzip":
        return gzip.compress(data, 1, mtime=0)
    return subprocess.run([how, "-c"], input=data, capture_output=True, check=True).stdout


class Layout:
    """Blobs, as in an OCI archive."""

    def __init__(self):
        self.files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(self, kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.files[f"blobs/{digest_of(data).replace(':', '/')}"] = data
        return {"mediaType": f"{_TYPES}.{kind}", "digest": digest_of(data), "size": len(data)}

    def image(self, *layers, arch="amd64", compression="gzip", **process):
        platform = {"os": "linux", "architecture": arch}
        rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
        config = self.blob("config.v1+json", {**platform, "config": process, "rootfs": rootfs})
        kind = f"layer.v1.tar+{compression}"
        packed = [self.blob(kind, compressed(layer, compression)) for layer in layers]
        return self._listing("manifest", config=config, layers=packed) | {"platform": platform}

    def index(self, *images):
        return self._listing("index", manifests=images)

    def _listing(self, name, **fields):
        kind = f"{name}.v1+json"
        return self.blob(kind, {"schemaVersion": 2, "mediaType": f"{_TYPES}.{kind}", **fields})

    def archive(self, *images):
        index = json.dumps({"schemaVersion": 2, "manifests": images}).encode()
        return tar_of(*(entry(*file) for file in {**self.files, "index.json": index}.items()))


def archive_of(*layers, **options):
    layout = Layout()
    return layout.archive(layout.image(*layers, **options))


def copy(archive, destination, *options):
    # Unpacked here, because skopeo needs root to unpack an OCI archive.
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        line = ["skopeo", "copy", *options, f"oci:{source}", destination]
        done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Registry:
    def __init__(self, home, address):
        self.home, self.address = home, address
        self.logins = home / "docker" / "config.json"
        self.logins.parent.mkdir()
        login = ["skopeo", "login", "--tls-verify=false", "--authfile", self.logins, address]
        login += ["--username", USER, "--password-stdin"]
        subprocess.run(login, input=PASSWORD.encode(), stdout=subprocess.DEVNULL, check=True)

    def push(self, name, archive, *options):
        """Returns the reference."""
        copy(
            archive,
            f"docker://{self.address}/{name}",
            *("--all", "--dest-tls-verify=false", "--dest-authfile", self.logins),
            *(options or ["--preserve-digests"]),
        )
        return f"{self.address}/{name}"

    def requests(self):
        return (self.home / "log").read_text().count("http.request.id=")


@contextlib.contextmanager
def registry(tls=None):
    """It asks for USER and PASSWORD. `tls` is the paths of a certificate and its key."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-registry-") as name:
        home = Path(name)
        hashed = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
        (home / "htpasswd").write_text(f"{USER}:{hashed}\n")
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": f"{home}/data"}},
            "auth": {"htpasswd": {"realm": "test", "path": f"{home}/htpasswd"}},
            "http": {"addr": "127.0.0.1:0"},
        }
        if tls:
            settings["http"]["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
        (home / "config.yml").write_text(json.dumps(settings))
        with (home / "log").open("w") as log:
            command = ["docker-registry", "serve", home / "config.yml"]
            process = subprocess.Popen(command, stdout=log, stderr=log)

        def listening():
            said = (home / "log").read_text()
            assert process.poll() is None, said
            return re.search(r"listening on (127\.0\.0\.1:\d+)", said)

        try:
            eventually(listening)
            yield Registry(home, listening()[1])
        finally:
            process.kill()
            process.wait()
