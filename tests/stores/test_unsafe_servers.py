"""Servers that `plan` reports and that a host refuses. This machine stands in for the host."""

import subprocess
import sys

import pytest
from redis import Redis

from fleetspec.placement.placer import place
from fleetspec.planning import store_checks
from fleetspec.planning.hostplan import HostPlan
from fleetspec.render.desired import desired_hosts
from fleetspec.scheduler.stores.client import Stores
from fleetspec.spec.secrets import SecretError
from fleetspec.ssh.connection import Result
from tests.stores.harness import Blocking, refused, store
from tests.support import specs
from tests.support.ports import free_port
from tests.support.stores import OPERATOR_PASSWORD, Postgres
from tests.support.tls import Authority

SAFE = "host all all all scram-sha-256"
NO_LAYERS = dict.fromkeys(("models", "prompts", "tools", "vector_index"), "none")


@pytest.fixture(scope="module")
def own_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def server(own_server):
    yield own_server
    own_server.reconfigure(SAFE)


@pytest.fixture
def new_client(run, tmp_path):
    """Its worker has not checked any server yet."""
    client = Blocking(run, Stores(), tmp_path)
    yield client
    client.close()


def run_here(argv, *, stdin, timeout):
    assert OPERATOR_PASSWORD not in str(argv)
    done = subprocess.run([sys.executable, *argv[1:]], input=stdin, capture_output=True)
    return Result(done.returncode, done.stdout, done.stderr)


def planned(url, *, run=run_here, places=None, hosts=("alpha",), **fields):
    """`places` gives the keys of a store for each tenant. All of them have this URL."""
    kind = "redis" if str(url).startswith("redis") else "postgres"
    kind = "chroma" if str(url).startswith("http") else kind
    document = specs.document(hosts=hosts)
    sales = document["tenants"].pop("sales")
    for tenant, keys in (places or {"sales": {}}).items():
        memory = {"type": kind, "url": {"env": f"{tenant.upper()}_URL"}, **keys}
        document.setdefault("consistency_groups", {})[tenant] = {"memory": memory, **NO_LAYERS}
        agents = {"clerk": {"image": "web", "consistency_group": tenant}}
        document["tenants"][tenant] = {**sales, "key": {"env": tenant.upper()}, "agents": agents}
    fleet = specs.load(document)
    desired = desired_hosts(fleet, place(fleet, None), specs.ARTIFACTS, {"web": "web"})
    value = url.encode() if isinstance(url, str) else url
    secrets = dict.fromkeys(desired["alpha"].secrets.values(), value)
    plan = HostPlan(
        host="alpha", group="all", state="changes", **{"scheduler": "restart", **fields}
    )
    plan = store_checks.add(plan, desired, secrets, run)
    assert OPERATOR_PASSWORD not in repr(plan)
    assert (plan.state == "refused") == bool(plan.refusals)
    return plan


def assert_refused(url, words):
    (refusal,) = planned(url).refusals
    assert refusal.startswith("the store memory of sales/clerk: ") and words in refusal


def assert_passes(url, **options):
    plan = planned(url, **options)
    assert (plan.refusals, plan.warnings) == ((), ())


@pytest.mark.parametrize(
    ("rule", "who"),
    [
        ("host all all all trust", "an agent's role"),
        ("hostnossl all all all trust", "an agent's role"),
        ("hostssl all all all trust", "an agent's role"),
        ("host all operator all trust", "the operator's role"),
        ("host postgres postgres all trust", "the role postgres"),
    ],
)
def test_a_server_that_trusts_the_host_is_refused(server, new_client, tmp_path, rule, who):
    server.reconfigure(rule, SAFE, authority=Authority(tmp_path))
    url = server.url.replace("disable", "prefer")
    assert_refused(url, f"log in as {who} without its password")
    memory = store("postgres", url)
    with refused("invalid", who, "pg_hba.conf"):
        new_client.url(memory)
    assert memory.instance not in server.sql(r"\du")
    server.reconfigure(SAFE)
    assert server.sql("SELECT 1", new_client.url(memory)) == "1"


@pytest.mark.parametrize("method", ["scram-sha-256", "md5", "password"])
def test_an_open_public_schema_is_refused_but_does_not_stop_an_erasure(server, new_client, method):
    encryption = "md5" if method == "md5" else "scram-sha-256"
    server.sql(
        f"SET password_encryption = '{encryption}';"
        f"ALTER ROLE operator PASSWORD '{OPERATOR_PASSWORD}'"
    )
    server.reconfigure(f"host all all all {method}")
    memory = store("postgres", server.url)
    assert_passes(server.url)
    new_client.url(memory)
    server.sql("GRANT CREATE ON SCHEMA public TO PUBLIC")
    try:
        assert_refused(server.url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        with refused("invalid", "REVOKE CREATE"):
            new_client.url(memory)
        new_client.erase([memory])
        assert memory.instance not in server.sql(r"\dn")
    finally:
        server.sql(
            "REVOKE CREATE ON SCHEMA public FROM PUBLIC;"
            f"ALTER ROLE operator PASSWORD '{OPERATOR_PASSWORD}'"
        )


def test_a_plan_names_postgres_whose_tls_would_fail(server, tmp_path, monkeypatch):
    bare, authority = server.url.partition("?")[0], Authority(tmp_path)
    assert_refused(bare, "offers no TLS")
    assert_passes(f"{bare}?sslmode=prefer")
    server.reconfigure(SAFE, authority=authority)
    assert_refused(f"{bare}?sslmode=require", "certificate is refused")
    assert_refused(f"{bare}?sslrootcert={tmp_path}/missing", "cannot read the file")
    assert_passes(f"{bare}?sslrootcert={authority.certificate}")
    authority.install(monkeypatch)
    assert_passes(bare)


def test_a_plan_names_redis_that_would_fail(redis, tmp_path, monkeypatch):
    assert_refused(redis.client_url, "in the clear")
    assert_passes(redis.url)
    authority = Authority(tmp_path)
    with authority.fronting(redis.client_url) as url:
        assert_refused(url, "certificate is refused")
        authority.install(monkeypatch)
        assert_passes(url)
    with Redis.from_url(redis.client_url) as operator:
        operator.execute_command("ACL SETUSER default nopass")
        try:
            assert_refused(redis.url, "needs no password")
        finally:
            operator.execute_command(f"ACL SETUSER default >{OPERATOR_PASSWORD}")


def test_a_store_that_cannot_be_checked_is_named_and_refuses_nothing(postgres):
    cases = {
        "out of reach": planned(postgres.url.replace(f":{postgres.port}", f":{free_port()}")),
        "refused the operator's login": planned(postgres.url.replace("@", "-old@")),
        "does not have python3 yet": planned(postgres.url, run=None, packages=("python3",)),
        "not available here": planned(SecretError("URL is not set"), run=None),
        "status 1": planned(postgres.url, run=lambda *_, **__: Result(1, b"", b"secret")),
    }
    for words, plan in cases.items():
        (warning,) = plan.warnings
        assert "not checked: the store memory of sales/clerk" in warning and words in warning
        assert plan.refusals == ()


def test_a_reload_tries_a_server_only_if_its_url_is_new(postgres):
    bare = postgres.url.partition("?")[0]
    assert_passes(bare, run=None, scheduler="reload")
    changed = {"secrets/tenants/sales/groups/clerk/memory.url": "changed"}
    assert planned(bare, scheduler="reload", secrets=changed).refusals


@pytest.mark.parametrize(
    ("key", "first", "second", "meet"),
    [
        ("schema", "common", "common", True),
        ("schema", "common_{tenant}", "common_{tenant}", False),
        ("schema", "m_{instance}", "m_{instance}", False),
        ("schema", "m_", "m_{instance}", False),
        ("prefix", "all:", "all:", True),
        ("prefix", "{tenant}", "{tenant}", True),
        ("prefix", "{tenant}:", "{tenant}:", False),
        ("prefix", "m", "m:{instance}:", True),
        ("prefix", "m:cafe", "m:{instance}:", True),
        ("prefix", "m:shared:", "m:{instance}:", False),
    ],
)
def test_a_shared_place_may_not_reach_another_tenants_data(key, first, second, meet):
    scheme = "rediss" if key == "prefix" else "postgresql"
    places = {
        tenant: {key: name, "shared": "{instance}" not in name}
        for tenant, name in (("acme", first), ("acme2", second))
    }
    plan = planned(f"{scheme}://127.0.0.1/0", run=None, places=places, scheduler="reload")
    assert bool(plan.refusals) == meet
    assert all(f"its shared {key} overlaps" in refusal for refusal in plan.refusals)
