"""What a real guest can reach and use. tests/native has the finer points of egress."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fleetspec.contract import control, layout
from tests.support.lab_host import STORAGE
from tests.support.waiting import eventually

pytestmark = pytest.mark.needs("isolation")

PORTS = (7701, 7702, 7703)
NAMES = """
10.77.5.3 api.lab.test
fd77:5::3 api.lab.test
10.77.5.4 inner.cdn.lab.test
198.51.100.4 a.cdn.lab.test
10.77.5.5 other.lab.test
10.77.5.1 self.lab.test
"""
# The same echo server listens on the host and, behind a veth, in a namespace of its own.
SERVERS = f"""
import os, socket, subprocess, threading, time
def echo(connection):
    with connection:
        while data := connection.recv(65536):
            time.sleep(10 if data == b"slow" else 0)
            connection.sendall(data)
def serve(listener):
    while True:
        threading.Thread(target=echo, args=listener.accept()[:1]).start()
def listen():
    for port in {PORTS}:
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        threading.Thread(target=serve, args=[listener]).start()
def ip(*lines):
    subprocess.run(["ip", "-b", "-"], input="\\n".join(lines).encode(), check=True)
def addresses(link, *numbers):
    forms = ("10.77.5.%d/24", "fd77:5::%d/64 nodad", "198.51.100.%d/24")
    return [f"address add {{form % n}} dev {{link}}" for n in numbers for form in forms]
listen()
home = os.open("/proc/self/ns/net", os.O_RDONLY)
os.unshare(os.CLONE_NEWNET)
listen()
ip("link add name in up type veth peer name outside netns 1", *addresses("in", 2, 3, 4, 5))
os.setns(home)
ip("link set outside up", *addresses("outside", 1))
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])
"""
# A denial must be a refusal at once: any other error ends the probe.
PROBE = """
import json, socket, sys
reached = []
for host, port in json.loads(sys.argv[1]):
    try:
        with socket.create_connection((host, port), 30) as connection:
            connection.sendall(b"hello")
            assert connection.recv(5) == b"hello"
        reached.append([host, port])
    except (ConnectionRefusedError, socket.gaierror):
        pass
print(json.dumps(reached))
"""
ALLOWED = [
    ["10.77.5.2", 7701],
    ["fd77:5::2", 7701],
    ["api.lab.test", 7702],
    ["fd77:5::3", 7702],
    ["a.cdn.lab.test", 7702],
    ["10.77.5.5", 7703],
    ["fd77:5::5", 7703],
]
DENIED = [
    ["10.77.5.2", 7702],
    ["fd77:5::2", 7702],
    ["10.77.5.5", 7701],
    ["fd77:5::5", 7701],
    ["api.lab.test", 7701],
    ["other.lab.test", 7703],
    ["inner.cdn.lab.test", 7702],
    ["self.lab.test", 7701],
    ["10.77.5.1", 7703],
    ["fd77:5::1", 7703],
    ["::ffff:10.77.5.1", 7703],
    [layout.HOST_ADDRESS, 7703],
    [layout.HOST_ADDRESS, layout.RELAY_PORT],
]
TRANSFER = """
import mmap, os, socket, threading, time
def seconds(work):
    started = time.monotonic()
    work()
    return time.monotonic() - started
def write():
    os.write(file := os.open("/data/load", os.O_CREAT | os.O_WRONLY | os.O_DIRECT), block)
    os.write(file, block)
def echo():
    with socket.create_connection(("10.77.5.2", 7701)) as connection:
        threading.Thread(target=connection.sendall, args=[bytes(5 * 2**16)]).start()
        assert len(connection.makefile("rb").read(5 * 2**16)) == 5 * 2**16
block = mmap.mmap(-1, 2**21)
print(seconds(write), seconds(echo))
"""
DEVICES = """
import socket, sys
api = socket.socket(socket.AF_UNIX)
api.connect(sys.argv[1])
api.sendall(b"GET /vm/config HTTP/1.1\\r\\n\\r\\n")
print(api.recv(65536).partition(b"\\r\\n\\r\\n")[2].decode())
"""
# Keeps a connection open in the background, sends on a signal, and notes what comes back.
HOLDER = """
import os, signal, socket
connection = socket.create_connection(("10.77.5.2", 7701))
signal.signal(signal.SIGUSR1, lambda *_: connection.send(b"echo "))
with open("/run/heard", "wb", buffering=0) as heard:
    if child := os.fork():
        raise SystemExit(print(child))
    try:
        while heard.write(connection.recv(99)):
            pass
    except ConnectionResetError:
        heard.write(b"reset")
"""
# A job in the background, whose connection then stays open and idle, as in a pool.
JOB = """
import os, socket, time
if os.fork():
    raise SystemExit
for stream in range(3):
    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
connection = socket.create_connection(("10.77.5.2", 7701))
connection.sendall(b"slow")
assert connection.recv(4) == b"slow"
with open("/data/job", "wb", buffering=0) as progress:
    for _ in range(10):
        progress.write(b".")
        os.fsync(progress)
        time.sleep(1)
time.sleep(3600)
"""
FLOOD = f"""
import contextlib, socket, time
from concurrent.futures import ThreadPoolExecutor
begun, end = set(), time.monotonic() + 5
def repeat(work, *args):
    while time.monotonic() < end:
        with contextlib.suppress(OSError):
            work(*args)
def console():
    with open("/dev/console", "wb", buffering=0) as file:
        file.write(b"x" * 256)
        begun.add("console")
def dial(port, content):
    with socket.socket(socket.AF_VSOCK) as connection:
        connection.settimeout(3)
        connection.connect((socket.VMADDR_CID_HOST, port))
        begun.add("control")
        connection.sendall(content)
control = {layout.SUPERVISOR_PORT}
floods = [(dial, control, b"x" * 2**23), (dial, control, b"[" * 9999 + b"\\n"), (dial, 7, b"x")]
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda flood: repeat(*flood), [(console,), *floods]))
print(*sorted(begun))
"""


@pytest.fixture(scope="module")
def servers(host):
    unit = "systemd-run --collect -u outside -p Type=notify python3 -c"
    host.sh(f'{unit} "$(cat)"', input=SERVERS)
    host.sh("cat >> /etc/hosts", input=NAMES)
    yield
    host.sh("systemctl stop outside; sed -i '/10.77.5\\|fd77:5:\\|198.51.100.4/d' /etc/hosts")


@pytest.fixture
def caller(servers, agents):
    caller = agents("demo/caller")
    caller.ask()
    return caller


@pytest.fixture
def neighbour(agents):
    neighbour = agents("other/neighbour")
    neighbour.ask()
    return neighbour


def python(agent, source, *args):
    done = agent.call(control.EXEC, command=("python3", "-S", "-c", source, *args), timeout=120)
    assert done.status == 0, done
    return done.stdout.decode()


def reached(agent, destinations):
    return json.loads(python(agent, PROBE, json.dumps(destinations)))


def devices(host, agent):
    """Firecracker's own account of them."""
    api = f"{layout.jail_root(STORAGE, agent.info.id)}/{layout.API_SOCKET}"
    config = json.loads(host.python(DEVICES, api))
    disk = next(drive for drive in config["drives"] if drive["drive_id"] == "disk")
    link = config["network-interfaces"][0]
    limiters = (disk["rate_limiter"], link["rx_rate_limiter"], link["tx_rate_limiter"])
    return [bucket["size"] for limiter in limiters for bucket in limiter.values() if bucket]


@contextlib.contextmanager
def reloaded(host, **changes):
    """The caller's settings, changed on the host as an apply would, in a tenth of the time."""
    path = f"{layout.CURRENT}/{layout.agent_dir('demo', 'caller')}/{layout.AGENT_FILE}"
    original = host.sh(f"cat {path}") + "\n"

    def put(content):
        host.sh(f"cat > {path}", input=content)
        host.call(control.RELOAD)

    try:
        put(json.dumps(json.loads(original) | changes))
        yield
    finally:
        put(original)


def test_a_guest_reaches_what_is_declared_and_nothing_else_even_after_a_flush(
    host, caller, neighbour
):
    assert reached(caller, ALLOWED + DENIED) == ALLOWED
    host.sh("nft flush ruleset")
    assert reached(caller, ALLOWED + DENIED) == ALLOWED
    assert reached(neighbour, ALLOWED + DENIED) == []
    # Guests share one address, and no link leads from one's namespace to another's.
    for agent in (caller, neighbour):
        links = host.sh(f"cut -d: -sf1 /proc/{agent.info.pid}/net/dev")
        assert links.split() == ["lo", layout.TAP]


@pytest.mark.full
def test_rules_rates_and_a_connection_follow_a_restart_a_reload_and_a_sleep(host, caller):
    pid = caller.info.pid
    holder = int(python(caller, HOLDER))
    host.restart_scheduler()
    declared = devices(host, caller)
    assert declared == [256 * 2**20, 5000, 128 * 2**20, 128 * 2**20]
    limits = {"disk_throughput": 2**20, "disk_operations": 500, "network_throughput": 2**16}
    with reloaded(host, egress=["10.77.5.2/32:7701"], limits=limits):
        assert reached(caller, ALLOWED) == ALLOWED[:1]
        assert devices(host, caller) == [2**20, 500, 2**16, 2**16]
        # Four and five seconds' worth. The first is free, and the last piece is not waited for.
        disk, network = map(float, python(caller, TRANSFER).split())
        assert disk > 1 and network > 2.5
        caller.sh(f"kill -USR1 {holder}; until test -s /run/heard; do sleep 0.1; done")
        assert caller.info.pid == pid
        caller.sleep()
    # Its snapshot has the low rates.
    assert reached(caller, ALLOWED[:3]) == ALLOWED[:3]
    assert devices(host, caller) == declared
    eventually(lambda: caller.sh("cat /run/heard") == "echo reset")


@pytest.mark.full
def test_a_job_that_awaits_a_reply_and_then_writes_ends_before_its_agent_sleeps(host, caller):
    with reloaded(host, suspend={"idle_after": 4}):
        python(caller, JOB)
        eventually(lambda: caller.info.state == "asleep", 120)
    assert caller.sh("cat /data/job") == "." * 10


@pytest.mark.full
def test_a_guest_that_floods_its_console_and_control_channel_hurts_only_itself(
    host, caller, neighbour
):
    info = caller.info
    # The emulated serial port would take a minute to fill the pipe.
    console = f"{STORAGE}/jails/{layout.FIRECRACKER}/{info.id}/console"
    host.sh(f"dd if=/dev/zero of={console} oflag=nonblock bs=512 count=999 2>&- || true")
    with ThreadPoolExecutor(1) as pool, host.connect() as client:
        request = control.Exec(instance=caller.name, command=("python3", "-S", "-c", FLOOD))
        flood = pool.submit(client.call, control.EXEC, request, timeout=120)
        answered = 0
        while not wait([flood], timeout=0.5).done:
            neighbour.ask()
            answered += 1
        assert flood.result().stdout == b"console control\n", flood.result()
    assert answered > 1
    cgroup = f"/sys/fs/cgroup/{layout.VMS_CGROUP}/{info.id}"
    cpu, memory, peak = host.sh(f"cd {cgroup}; cat cpu.max memory.max memory.peak").splitlines()
    assert cpu == "150000 100000" and int(peak) <= int(memory) < 2**29
    caller.sleep()
