"""Three simulated hosts with a bucket, and callers who reach an instance through any of them."""

from fleetspec.contract import control, users
from tests.sim.internals import Refused
from tests.sim.operation import Disconnected
from tests.support import specs

HOSTS = ("alpha", "beta", "gamma")
AFTER = 60
BACKUP = {
    "url": "s3://vault/sim",
    "endpoint": "http://127.0.0.1:9",
    "access_key": {"env": "ID"},
    "secret_key": {"env": "KEY"},
    "every": "1m",
}


def spec(hosts=HOSTS, *, durable="bucket", tenant=None, suspend=None, **sections):
    common = (
        {"suspend": "brief", "write_log": {"durable": durable}} if durable else {"suspend": "brief"}
    )
    agents = {"crowd": common | {"count": 3}, "desk": common | {"per_user": {"max": 64}}}
    declared = {"backup": BACKUP, "failover": {"after": f"{AFTER}s"}, "ingress": {}} | sections
    return specs.document(
        agents,
        hosts if isinstance(hosts, dict) else {name: specs.host(name) for name in hosts},
        tenant=tenant,
        suspend_policies={"brief": {"idle_after": "20s", **(suspend or {})}},
        **{key: value for key, value in declared.items() if value is not None},
    )


def unit_of(name):
    agent, _, key = name.rpartition("/")
    return f"{agent}/{users.shard_key(key)}" if agent == "sales/desk" else name


def owners(sim, name):
    return [host for host in sim.hosts.values() if host.serves(unit_of(name))]


def owner(sim, name):
    (host,) = owners(sim, name)
    return host


def users_on(sim, host, count):
    names = (f"sales/desk/user-{number}" for number in range(100 * count))
    return [name for name in names if owners(sim, name) == [host]][:count]


def through(sim, door, name, fact=None):
    """Follow the hosts' answers as the ingress does, and return the agent's reply."""
    for _ in range(3):
        try:
            return door.begin_request(name, fact).result()
        except Refused as error:
            if error.owner not in sim.hosts:
                raise
            door = sim.hosts[error.owner]
    return door.begin_request(name, fact).result()


def eventually(sim, door, name, seconds=600):
    """Try again, as a caller does after 503."""
    for _ in range(seconds // 5):
        try:
            return through(sim, door, name)
        except (Refused, Disconnected):
            sim.advance(5)
    return through(sim, door, name)


def isolate(sim, host):
    host.bucket_fault = "hanging"
    sim.partitions |= {frozenset((host.name, other)) for other in sim.hosts}


def heal(sim):
    sim.partitions.clear()
    for host in sim.hosts.values():
        host.bucket_fault = None


def back_up(*hosts):
    for host in hosts:
        assert host.call(control.BACK_UP).failure is None
