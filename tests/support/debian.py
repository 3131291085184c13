"""A small signed Debian archive in a directory, so that tests can pin packages with no network."""

import hashlib
import subprocess
from email.utils import formatdate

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
        directory = archive / "dists" / suite
        listing = "".join(
            f"Package: {name}\nArchitecture: amd64\nVersion: {version}\n{PACKAGES[name]}"
            f"Filename: pool/{name}.deb\nSize: 1\n\n"
            for name, version in versions.items()
        ).encode()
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
