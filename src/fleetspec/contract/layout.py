"""Paths and addresses on a host. docs/architecture.md describes them."""

from pathlib import PurePosixPath

CONFIG_ROOT = "/etc/fleetspec"
RELEASES = f"{CONFIG_ROOT}/releases"
CURRENT = f"{CONFIG_ROOT}/current"
CONTROL_SOCKET = "/run/fleetspec/control.sock"
INGRESS_SOCKET = "/run/fleetspec/ingress.sock"
APPLY_LOCK = "/run/fleetspec-apply.lock"
DEFAULT_STORAGE = "/var/lib/fleetspec"
# In the storage directory. It has a directory for each release, which that release links to.
RELEASE_SECRETS = "release-secrets"
STORAGE_ID_FILE = "storage-id"

SCHEDULER_UNIT = "fleetspec-scheduler.service"
SOCKET_UNIT = "fleetspec-scheduler.socket"
VMS_UNIT = "fleetspec-vms.service"
INGRESS_UNIT = "fleetspec-ingress.service"
ENABLED_UNITS = (VMS_UNIT, SOCKET_UNIT, SCHEDULER_UNIT)
UNITS = (*ENABLED_UNITS, INGRESS_UNIT)  # The scheduler starts the ingress where a spec has one.
# Above every range that systemd and useradd hand out. VMs get the uids after it.
INGRESS_UID = 1_900_000_000
SPARE_JAIL = "spare"
SPARE_UIDS = range(2_100_000_000, 2_140_000_000)  # far above the instances' own
VMS_CGROUP = f"system.slice/{VMS_UNIT}"
PACKAGES = ("ca-certificates", "e2fsprogs", "nftables", "python3", "socat")

# Inside a release.
HOST_FILE = "host.json"
LAUNCHER = "bin/fleetspec-host"
PROBE_DIR = "probe"
AGENT_FILE = "agent.json"
JAILER_FILE = "jailer.json"
VM_FILE = "vm.json"
NETWORK_FILE = "network.nft"
# Added by `apply`, never by `render`.
RELEASE_FILE = "release.json"
APPLIED_FILE = "applied.json"
TRACING_HEADERS_DIR = "secrets/tracing"
ALERT_WEBHOOK_FILE = "secrets/alerts/webhook"
TLS_CERT_FILE = "secrets/ingress/cert"
TLS_KEY_FILE = "secrets/ingress/key"
BACKUP_KEY_FILES = ("secrets/backup/access_key", "secrets/backup/secret_key")

# Inside an artifact. Each also holds CHECKSUMS, in the format of `sha256sum`.
CHECKSUMS = "SHA256SUMS"
FIRECRACKER = "firecracker"
JAILER = "jailer"
KERNEL = "vmlinux"
INITRD = "initrd"
SYSTEM_DRIVE = "system.squashfs"
IMAGE_DRIVE = "image.squashfs"
# In the root of a container image's drive: JSON with its command, env, workdir and user.
IMAGE_SETTINGS = ".fleetspec-image.json"

# Inside a jail.
DISK = "disk.ext4"
API_SOCKET = "api.sock"
VSOCK = "v.sock"
SUPERVISOR_PORT = 1024
GATEWAY_PORT = 1025
MAX_SOCKET_PATH = 107
INSTANCE_ID_LENGTH = 16

# Every VM sees the same link, each in its own namespace.
TAP = "tap0"
HOST_ADDRESS = "100.127.255.253"
GUEST_ADDRESS = "100.127.255.254"
HOST_MAC = "06:00:64:7f:ff:fd"
GUEST_MAC = "06:00:64:7f:ff:fe"
HOST_LINK6 = "fe80::1"
GUEST_LINK6 = "fe80::2"
GUEST_ADDRESS6 = "fd66:6c65:6574::2"
# What the namespace's rules and the scheduler agree on.
OPEN_GROUP = 1
SYN_LOG_GROUP = 1
ADMITTED_MARK = 1
REFUSED_MARK = 2
RELAY_PORT = 1

MIN_TENANT_KEY_BYTES = 16


def agent_dir(tenant: str, agent: str) -> str:
    return f"agents/{tenant}/{agent}"


def client_tokens_dir(tenant: str, client: str) -> str:
    """This directory holds the client's tokens, in the files `0`, `1` and so on."""
    return f"secrets/tenants/{tenant}/clients/{client}"


def operator_tokens_dir(operator: str) -> str:
    """This directory holds the digests of the operator's tokens, in numbered files."""
    return f"secrets/operators/{operator}"


def size_dir(size: str) -> str:
    """Below an agent's directory, this has VM_FILE and JAILER_FILE for an `on_demand` size."""
    return f"sizes/{size}"


def could_be_instance_id(text: str) -> bool:
    return len(text) == INSTANCE_ID_LENGTH and not text.strip("0123456789abcdef")


def tenant_keys_dir(tenant: str) -> str:
    """This directory holds the tenant's keys, newest first, in the files `0`, `1` and so on."""
    return f"secrets/tenants/{tenant}/keys"


def peer_keys_dir(tenant: str) -> str:
    """This directory holds the numbered keys with which the tenant's hosts authenticate."""
    return f"secrets/tenants/{tenant}/peers"


def agent_secrets_dir(tenant: str, agent: str) -> str:
    """This directory holds one file for each of the agent's secrets, under its name."""
    return f"secrets/tenants/{tenant}/agents/{agent}"


def artifacts_dir(storage: str) -> str:
    return f"{storage}/artifacts"


def libraries_artifact(libraries: str, python: str) -> str:
    """The scheduler's dependencies differ by the host's Python, given as "3.13"."""
    return f"{libraries}-py{python}"


def jail_root(storage: str, instance_id: str) -> str:
    return str(PurePosixPath(storage, "jails", FIRECRACKER, instance_id, "root"))


def longest_socket_path(storage: str) -> str:
    return f"{jail_root(storage, 'x' * INSTANCE_ID_LENGTH)}/{VSOCK}_{SUPERVISOR_PORT}"
