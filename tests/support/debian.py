"""A small signed Debian archive in a directory, so that tests can pin packages with no network."""

import hashlib
import subprocess
import tempfile
from email.utils import formatdate
from pathlib import Path

KERNEL = "linux-image-cloud-amd64"
# Each package's own fields. Add a name here if a test's spec needs it.
PACKAGES = {
    "base-files": "Essential: yes\n",
    "python3": "Depends: libssl3, libstdc++6\n",
    KERNEL: "Depends: udev\n",
    **dict.fromkeys(("libssl3", "libstdc++6", "udev", "busybox", "busybox-static"), ""),
    **dict.fromkeys(("apt", "ca-certificates", "curl", "git", "nginx"), ""),
}


class Signer:
    """A key, and the file for APT_CONFIG that makes apt trust it."""

    def __init__(self, directory):
        self._home = directory / "gnupg"
        self._home.mkdir(mode=0o700)
        self._gpg("--passphrase", "", "--quick-generate-key", "archive", "ed25519", "sign", "never")
        (directory / "trusted").mkdir()
        self._gpg("--output", directory / "trusted/archive.gpg", "--export")
        self.apt_config = directory / "apt.conf"
        self.apt_config.write_text(f'Dir::Etc::TrustedParts "{directory / "trusted"}";\n')

    def publish(self, archive, suite, versions):
        """Write a suite that offers these packages."""
        stanzas = (
            f"{_control(name, version, PACKAGES[name])}Filename: pool/{name}.deb\nSize: 1\n"
            for name, version in versions.items()
        )
        self._publish(archive, suite, stanzas)

    def publish_real(self, archive, suite, versions):
        """The same, with packages that can be unpacked. Each has its version in /NAME.

        As in Debian, KERNEL depends on a package whose name changes with its version.
        """
        fields = {name: PACKAGES[name] for name in versions}
        if KERNEL in versions:
            image = f"linux-image-{versions[KERNEL]}-cloud-amd64"
            versions = {**versions, image: versions[KERNEL]}
            fields |= {KERNEL: f"Depends: {image} (= {versions[KERNEL]})\n", image: fields[KERNEL]}
        stanzas = (_pack(archive, name, versions[name], fields[name]) for name in versions)
        self._publish(archive, suite, stanzas)

    def _publish(self, archive, suite, stanzas):
        directory, listing = archive / "dists" / suite, "\n".join([*stanzas, ""]).encode()
        (directory / "main/binary-amd64").mkdir(parents=True, exist_ok=True)
        (directory / "main/binary-amd64/Packages").write_bytes(listing)
        (directory / "Release").write_text(
            f"Codename: {suite}\nDate: {formatdate(0, usegmt=True)}\n"
            "Architectures: amd64\nComponents: main\nSHA256:\n"
            f" {hashlib.sha256(listing).hexdigest()} {len(listing)} main/binary-amd64/Packages\n"
        )
        self._gpg("--output", directory / "InRelease", "--clearsign", directory / "Release")

    def mirror(self, directory):
        """Write a mirror with every package at version 1, and return its URL."""
        for suite in ("trixie", "bookworm"):
            self.publish(directory / "debian", suite, dict.fromkeys(PACKAGES, "1"))
            self.publish(directory / "debian-security", f"{suite}-security", {"base-files": "1"})
        return (directory / "debian").as_uri()

    def close(self):
        subprocess.run(["gpgconf", "--homedir", self._home, "--kill", "gpg-agent"], check=True)

    def _gpg(self, *arguments):
        command = ["gpg", "--homedir", self._home, "--batch", "--yes", *arguments]
        subprocess.run(command, check=True, capture_output=True)


def _control(name, version, fields):
    return f"Package: {name}\nArchitecture: amd64\nVersion: {version}\n{fields}"


def _pack(archive, name, version, fields):
    """Write a package into the archive's pool, and return its stanza for the index."""
    control = _control(name, version, fields)
    relative = f"pool/{hashlib.sha256(control.encode()).hexdigest()}.deb"
    (archive / "pool").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as tree:
        Path(tree, "DEBIAN").mkdir()
        Path(tree, "DEBIAN/control").write_text(control)
        Path(tree, name).write_text(version)
        command = ["dpkg-deb", "--nocheck", "-Zgzip", "--build", tree, archive / relative]
        subprocess.run(command, check=True, capture_output=True)
    content = (archive / relative).read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    return f"{control}Filename: {relative}\nSize: {len(content)}\nSHA256: {digest}\n"
