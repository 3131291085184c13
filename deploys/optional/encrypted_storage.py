"""An encrypted XFS volume for the host's storage, on a disk that the spec names."""

from pyinfra.context import host
from pyinfra.facts.server import OsRelease

from fleetspec.engine import optional_operations

disk, path = host.data.storage_disk, host.data.storage_path
unlock = host.data.get("storage_unlock", "apply")

optional_operations.install("cryptsetup-bin", "socat", "xfsprogs")
# Earlier systems have the reader of /etc/crypttab in systemd itself.
if unlock == "boot" and host.get_fact(OsRelease).get("version_id") not in ("12", "24.04"):
    optional_operations.install("systemd-cryptsetup")

is_empty = host.get_fact(optional_operations.VolumeState, disk, path, unlock) == "empty"
optional_operations.encrypted_volume(
    name=f"{'format' if is_empty else 'unlock'} {disk}, and mount it at {path}",
    disk=disk,
    path=path,
    passphrase=host.data.storage_key,
    unlock=unlock,
)
