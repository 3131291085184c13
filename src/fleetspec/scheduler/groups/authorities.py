"""The certificate authorities that a guest needs to check its stores as the host does."""

import functools
import gzip
import hashlib
import io
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path

from fleetspec.scheduler.stores import naming, probe
from fleetspec.scheduler.stores.records import Store, StoreError

# The file may also hold a private key, which stays on the host.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def tree(stores: Iterable[Store]) -> tuple[str, bytes] | None:
    """Return a version and a tar.gz with a file for each store whose certificate is checked."""
    files = []
    for store in stores:
        if store.type in ("command", "chroma"):
            continue  # The guest never connects to their servers.
        if (tls := naming.tls(store)).mode == "verify-full":
            path = Path(probe.authorities_file(tls.authorities))
            try:
                files.append((store.name, path, path.stat().st_mtime_ns))
            except OSError:
                raise StoreError("invalid", store.name, probe.NO_AUTHORITIES) from None
    return _packed(tuple(files)) if files else None


@functools.lru_cache(maxsize=16)
def _packed(files: tuple[tuple[str, Path, int], ...]) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path, _ in files:
            content = b"\n".join([*_CERTIFICATE.findall(path.read_bytes()), b""])
            member = tarfile.TarInfo(f"{name}.pem")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:40], gzip.compress(buffer.getvalue())
