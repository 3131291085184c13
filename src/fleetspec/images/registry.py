"""Fetches container images from a registry with skopeo, and verifies what arrives."""

import base64
import contextlib
import functools
import io
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fleetspec.contract.wording import one_line
from fleetspec.images import archive, extraction, manifests, tools
from fleetspec.images.extraction import ImageError
from fleetspec.images.manifests import Config, Contents, Descriptor, ImageManifest
from fleetspec.spec import secrets
from fleetspec.spec.oci import Published

ANSWER_SECONDS = 120
_MAX_INDEXES = 4  # one inside another
_UNDATED = "1970-01-01T00:00:00Z"
_NEEDS_LOGIN = "unauthorized|authenticat|denied|username/password"
_REMEDIES = {
    "x509|certificate": "give the certificate of the registry's authority as `registry.ca`",
    "HTTP response to HTTPS": "serve it with TLS, or allow plain HTTP with `registry.insecure`",
    _NEEDS_LOGIN: (
        "check the name and the login: `registry.username` and `registry.password`, or log in with "
        "docker or podman"
    ),
    "manifest unknown|name unknown": (
        "check the name and the tag; if the pinned image was deleted, run `fleetspec lock --update`"
    ),
    "invalid reference": "write REGISTRY/NAME:TAG, with the name in lower case",
    "": "check that this machine reaches the registry",
}


def look_up(source: Published) -> str:
    """Return the tag's current digest, which is the one that `docker pull` prints."""
    registry = _Registry(source)
    raw = registry.inspect(source.tagged)
    digest, manifest = registry.image_in(raw, manifests.digest_of(raw))
    assert manifest.config
    config = registry.inspect(f"{source.repository}@{digest}", "--config")
    _config(config, manifest.config)
    return manifests.digest_of(raw)


@contextlib.contextmanager
def fetched(source: Published, pin: str, scratch: Path) -> Iterator[Contents]:
    with _downloaded(source, pin, scratch) as (config, _, layers):
        yield Contents(config, [functools.partial(io.FileIO, layer) for layer in layers])


def save(source: Published, pin: str, target: Path, tag: str) -> None:
    """Write the pinned image as an archive that a build engine can load."""
    with _downloaded(source, pin, target.parent) as (_, raw, layers):
        config = json.loads(raw)
        # The history is optional, but buildah cannot build on an image that has none.
        config["history"] = config.get("history") or [{"created": _UNDATED} for _ in layers]
        listed = {"Config": "config.json", "RepoTags": [tag], "Layers": [p.name for p in layers]}
        documents = {"config.json": config, "manifest.json": [listed]}
        files = {name: archive.File(json.dumps(each).encode()) for name, each in documents.items()}
        archive.write(target, files | {layer.name: archive.File(layer) for layer in layers})


@contextlib.contextmanager
def _downloaded(
    source: Published, pin: str, scratch: Path
) -> Iterator[tuple[Config, bytes, list[Path]]]:
    """Yield the image's configuration, both checked and as it came, and its layers' files."""
    registry, directory = _Registry(source), scratch / "blobs"
    digest, manifest = registry.image_in(registry.inspect(f"{source.repository}@{pin}"), pin)
    assert manifest.config
    registry.skopeo(
        *("copy", "--quiet", "--retry-times=2", "--preserve-digests"),
        *(f"docker://{source.repository}@{digest}", f"dir:{directory}"),
        prefix="src-",
    )

    def blob(descriptor: Descriptor) -> Path:
        return directory / descriptor.digest.removeprefix("sha256:")

    raw = blob(manifest.config).read_bytes()
    yield _config(raw, manifest.config), raw, list(map(blob, manifest.layers or ()))
    shutil.rmtree(directory)


def verifies_tls(source: Published) -> bool:
    """Return whether the certificate is verified. If it is not, skopeo also tries plain HTTP."""
    host = source.registry.partition(":")[0]
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    return bool(source.ca) or not (source.insecure or is_local)


def _config(data: bytes, descriptor: Descriptor) -> Config:
    config = manifests.decode(data, Config, "configuration", descriptor.digest)
    return manifests.for_hosts([(config, config)])[0]


class _Registry:
    def __init__(self, source: Published) -> None:
        tools.require("skopeo")
        self.source = source
        self.login, self.why_no_login = _login(source)

    def image_in(self, raw: bytes, digest: str) -> tuple[str, ImageManifest]:
        """Follow a manifest or an index to the manifest of the image that hosts can run."""
        for _ in range(_MAX_INDEXES):
            manifest = manifests.decode(raw, ImageManifest, "manifest", digest)
            if manifest.config:
                if (
                    sum(layer.size for layer in manifest.layers or ()) > extraction.MAX_BYTES
                    or manifest.config.size > extraction.MAX_READ
                ):
                    raise extraction.too_large()
                return digest, manifest
            if not manifest.manifests:
                break
            offers = [(each.platform, each) for each in manifest.manifests if each.platform]
            digest = (manifests.for_hosts(offers) if offers else manifest.manifests)[0].digest
            raw = self.inspect(f"{self.source.repository}@{digest}")
        raise ImageError("it is no OCI image, nor one of Docker's schema 2; push it again")

    def inspect(self, name: str, *options: str) -> bytes:
        timeout = f"--command-timeout={ANSWER_SECONDS}s"
        return self.skopeo(timeout, "inspect", "--raw", *options, f"docker://{name}")

    def skopeo(self, *arguments: str, prefix: str = "") -> bytes:
        options = [f"--{prefix}tls-verify={str(verifies_tls(self.source)).lower()}"]
        with (
            tempfile.TemporaryDirectory() as certificates,
            tempfile.TemporaryFile() as output,
            _login_file() as (authfile, path),
        ):
            if self.source.ca:
                _copy_authority(self.source.ca, Path(certificates, "ca.crt"))
                options.append(f"--{prefix}cert-dir={certificates}")
            encoded = base64.b64encode(self.login).decode()
            if self.login:
                logins = {"auths": {self.source.registry: {"auth": encoded}}}
                authfile.write(json.dumps(logins).encode())
                options.append(f"--{prefix}authfile={path}")
            try:
                tools.run("skopeo", *arguments, *options, stdin=authfile, stdout=output, doing="")
            except tools.ToolError as error:
                password = self.login.partition(b":")[2].decode(errors="replace")
                raise _explained(error.output, (encoded, password), self.why_no_login) from None
            output.seek(0)
            return output.read(extraction.MAX_READ)


@contextlib.contextmanager
def _login_file() -> Iterator[tuple[IO[bytes], str]]:
    """Yield a file for skopeo's standard input, and the path at which skopeo finds it.

    The login is in no command line. On Linux it is on no disk either. Other systems have no files
    in memory, so they get a temporary one that only its owner can read.
    """
    if sys.platform == "linux":
        with open(os.memfd_create("login"), "w+b", buffering=0) as in_memory:
            yield in_memory, "/dev/stdin"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as private:
            yield private, private.name


def _copy_authority(ca: Path, target: Path) -> None:
    try:
        shutil.copyfile(ca, target)
    except OSError as error:
        raise ImageError(f"cannot read {ca} ({error.strerror}); correct `registry.ca`") from None


def _explained(output: str, hidden: tuple[str, ...], why_no_login: str) -> ImageError:
    said = output.strip().rpartition("\n")[2] or "skopeo did not finish"
    if logged := re.search(r'msg=(".*")', said):
        with contextlib.suppress(ValueError):
            said = json.loads(logged[1])
    # A registry may quote the request.
    for secret in filter(None, hidden):
        for form in (secret, json.dumps(secret)[1:-1]):
            said = said.replace(form, "***")
    remedy = next(text for sign, text in _REMEDIES.items() if re.search(sign, said))
    if why_no_login and re.search(_NEEDS_LOGIN, said):
        said = f"{why_no_login}; {said}"
    return ImageError(f"cannot be fetched; {remedy}\n  {one_line(said[:1000])}")


def _login(source: Published) -> tuple[bytes, str]:
    """Return USER:PASSWORD or nothing, and why Docker's credential store gave nothing.

    With nothing, skopeo uses the logins that docker and podman keep, or none for a public image.
    """
    if source.login:
        return source.login[0].encode() + b":" + secrets.resolve(source.login[1]), ""
    # skopeo knows Docker's `auths` and `credHelpers`, but not its `credsStore`.
    directory = os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"
    server = "https://index.docker.io/v1/" if source.registry == "docker.io" else source.registry
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        settings = json.loads(Path(directory, "config.json").read_bytes())
        if settings["credsStore"] and server not in (settings.get("credHelpers") or ()):
            return _ask_helper(f"docker-credential-{settings['credsStore']}", server)
    return b"", ""


def _ask_helper(helper: str, server: str) -> tuple[bytes, str]:
    try:
        answer = subprocess.run(
            [helper, "get"], input=server.encode(), capture_output=True, timeout=ANSWER_SECONDS
        )
    except OSError as error:
        return b"", f"{helper} cannot be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        return b"", f"{helper} did not answer in time"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if (login := json.loads(answer.stdout))["Secret"]:
            return "{Username}:{Secret}".format_map(login).encode(), ""
    if answer.returncode:
        said = (answer.stderr or answer.stdout).decode(errors="replace").strip()
        return b"", f"{helper} says: {said[:300]}"
    return b"", f"{helper} gave no user name and password"
