"""An agent with a consistency group on a lab host, and this machine's servers within its reach.

Guests may not connect to their host, so the servers appear in a namespace behind a veth.
"""

import contextlib
import subprocess
from types import SimpleNamespace

from tests.support.stores import OPERATOR_PASSWORD

ADDRESS = "10.77.6.2"
POSTGRES, REDIS, MCP, CHROMA = 5432, 6379, 8000, 8443

_UNIT = "lab-stores"
_NAMESPACE = f"""
ip link add name in up type veth peer name stores netns 1
ip address add {ADDRESS}/24 dev in
nsenter -t 1 -n sh -c 'ip address add 10.77.6.1/24 dev stores; ip link set stores up'
for socket in /run/{_UNIT}/*; do
    socat TCP-LISTEN:${{socket##*/}},fork,reuseaddr,nodelay UNIX-CONNECT:$socket &
done
until [ $(ss -Hlt | wc -l) = $(ls /run/{_UNIT} | wc -l) ]; do sleep 0.1; done
systemd-notify --ready
wait
"""


def keep_on_host(lab):
    """`plan` tries each store. Until `relayed` adds its route, that must not leave the host."""
    for host in lab.hosts:
        lab.ssh(host, "ip route replace unreachable 10.77.6.0/24 metric 4096")


def declare(lab, fleet, *, dimensions):
    """Adds the image `recaller`. Gives a group with PostgreSQL and pgvector."""
    keep_on_host(lab)
    fleet["images"]["recaller"] = lab.copy_agent("recaller", "python3-psycopg2")
    url = f"postgresql://operator:{OPERATOR_PASSWORD}@{ADDRESS}:{POSTGRES}/agents?sslmode=disable"
    (lab.directory / "secrets/postgres").write_text(url)
    return {
        "memory": {"type": "postgres", "url": {"file": "secrets/postgres"}},
        "vector_index": {"type": "pgvector", "url": {"file": "secrets/postgres"}},
        "prompts": "none",
        "tools": "none",
        "models": {"embedding": {"name": "letters", "dimensions": dimensions}},
    }


def authority(lab):
    """A self-signed certificate for ADDRESS, made on first use."""
    certificate, key = (lab.directory / f"secrets/stores.{end}" for end in ("crt", "key"))
    if not certificate.exists():
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
        names = ["-subj", f"/CN={ADDRESS}", "-addext", f"subjectAltName=IP:{ADDRESS}"]
        files = ["-out", certificate, "-keyout", key]
        subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
    return SimpleNamespace(certificate=certificate, key=key)


def install_authority(lab):
    """Put `authority` on the hosts, and give its path there."""
    path = f"/etc/{_UNIT}.crt"
    for host in lab.hosts:
        lab.ssh(host, f"cat > {path}", input=authority(lab).certificate.read_text())
    return path


def verify_postgres(lab):
    """Make the URL that `declare` wrote check the server's certificate against `authority`."""
    path, secret = install_authority(lab), lab.directory / "secrets/postgres"
    secret.write_text(secret.read_text().replace("sslmode=disable", f"sslrootcert={path}"))


@contextlib.contextmanager
def relayed(lab, ports):
    """`ports` gives this machine's loopback port for each port at ADDRESS."""
    host = lab.hosts[0]
    lab.ssh(host, f"systemctl stop {_UNIT} 2>&-; rm -rf /run/{_UNIT}; mkdir /run/{_UNIT}")
    forwards = [f"-R/run/{_UNIT}/{there}:127.0.0.1:{here}" for there, here in ports.items()]
    start = (
        f"systemd-run -q --collect -u {_UNIT} -p Type=notify -p NotifyAccess=all "
        f"-p PrivateNetwork=yes bash -e /run/{_UNIT}.sh"
    )
    lab.ssh(host, f"cat > /run/{_UNIT}.sh", input=_NAMESPACE)
    line = f"{start} && echo ready && cat; systemctl stop {_UNIT}"
    options = ["-F", lab.ssh_config, "-oControlPath=none", "-oExitOnForwardFailure=yes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["ssh", *options, *forwards, host, line], **pipes) as tunnel:
        assert tunnel.stdout.readline() == b"ready\n"
        yield
