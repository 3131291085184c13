"""`host prune-stores`, with two schedulers, a real PostgreSQL and a real Redis."""

import contextlib

import pytest
from redis import from_url

from fleetspec.contract import control, layout
from fleetspec.placement import lockfile
from fleetspec.placement.lock import Lock, format_lock
from tests.native.hosts import CLERK, Site
from tests.support.stores import Postgres, Redis

STORAGE = {"alpha": "a" * 16, "beta": "b" * 16}
NOTHING = "no store has data of an instance that was given up\n"


@pytest.fixture(scope="module")
def servers():
    with Postgres() as postgres, Redis() as redis:
        yield postgres, redis


@pytest.fixture
def fleets(servers, tmp_path_factory, monkeypatch):
    """Gives fleets of one name on the same servers. Each has a tenant key of its own."""
    stores = [{"type": kind, "url": {"env": kind.upper()}} for kind in ("postgres", "redis")]
    group = {"consistency": "crash", "memory": stores}
    group |= dict.fromkeys(("models", "prompts", "tools", "vector_index"), "none")

    def fleet():
        root = tmp_path_factory.mktemp("f")
        monkeypatch.setattr(layout, "APPLY_LOCK", str(root / "lock"))
        site = Site(root, {"consistency_group": "g"}, consistency_groups={"g": group})
        site.secrets |= {"POSTGRES": servers[0].url, "REDIS": servers[1].url}
        site.secrets["SALES_KEY"] = str(root).rjust(32, "k")
        stack.enter_context(contextlib.closing(site.begin()))
        for host, storage_id in STORAGE.items():
            (root / f"{host}-storage" / layout.STORAGE_ID_FILE).write_text(f"{storage_id}\n")
        write_lock(site)
        return site

    with contextlib.ExitStack() as stack:
        yield fleet


def write_lock(site):
    lock = Lock(site.spec["name"], {}, site.placement, STORAGE)
    (site.root / "fleet.lock").write_text(format_lock(lock))


class Clerk:
    """An instance that has written to both stores."""

    def __init__(self, site, servers, host="alpha"):
        self.id, (self._postgres, self._redis) = site.start(host=host), servers
        given = site.schedulers[host].admit(CLERK)
        self._postgres.sql("CREATE TABLE facts AS SELECT 'a fact'", given["MEMORY_URL"])
        with from_url(given["MEMORY_2_URL"]) as keys:
            keys.set(given["MEMORY_2_PREFIX"] + "fact", "a fact")

    def traces(self):
        schemas_and_roles = "SELECT nspname FROM pg_namespace UNION SELECT rolname FROM pg_roles"
        with from_url(self._redis.url.partition("?")[0], decode_responses=True) as keys:
            names = [*keys.keys(), *keys.acl_users(), *keys.hkeys("fleetspec_stage_marks")]
        names += self._postgres.sql(schemas_and_roles).split()
        return sum(self.id in name for name in names)


def give_up_alpha(site):
    site.spec["hosts"]["alpha"]["state"] = "lost"
    site.placement = lockfile.forget(Lock("shop", {}, site.placement), ["alpha"]).placement
    site.prepare()
    write_lock(site)


def prune(site, *words, fails=False):
    return site.command("host", "prune-stores", *words, fails=fails)


def test_only_the_data_of_this_fleets_lost_instances_is_erased(fleets, servers):
    neighbour, site = Clerk(fleets(), servers), fleets()
    lost = Clerk(site, servers)
    assert prune(site, "--yes").stdout == NOTHING
    give_up_alpha(site)
    successor = Clerk(site, servers, "beta")
    asked = prune(site, fails=True).stdout
    assert [each.id in asked for each in (lost, successor, neighbour)] == [True, False, False]
    assert site.call("beta", control.PRUNE_STORES, ids=(successor.id, neighbour.id)).names == ()
    assert lost.traces() == 6

    assert "erased the data of 1 instance" in prune(site, "--yes").stdout
    assert [each.traces() for each in (lost, successor, neighbour)] == [0, 6, 6]
    (event,) = site.call("beta", control.AUDIT, action="prune-stores")
    assert lost.id in event.detail
    assert prune(site, "--yes").stdout == NOTHING


def test_an_instance_that_moved_in_its_sleep_keeps_its_data(fleets, servers):
    clerk = Clerk(site := fleets(), servers)
    site.write("a fact")
    site.apply(alpha="draining")
    assert "is not where fleet.lock has it" in str(prune(site, "--yes", fails=True).exception)
    write_lock(site)
    assert (prune(site, "--yes").stdout, clerk.traces()) == (NOTHING, 6)


def test_nothing_is_erased_while_an_instance_may_be_on_a_host_that_is_not_heard(fleets, servers):
    clerk = Clerk(site := fleets(), servers)
    site.spec["hosts"]["gamma"] = {**site.spec["hosts"]["beta"], "address": "gamma.example"}
    assert "until all hosts answer" in str(prune(site, "--yes", fails=True).exception)
    del site.spec["hosts"]["gamma"]

    (site.root / "beta-storage" / layout.STORAGE_ID_FILE).rename(site.root / "aside")
    assert "beta does not have the storage" in str(prune(site, "--yes", fails=True).exception)
    (site.root / "aside").rename(site.root / "beta-storage" / layout.STORAGE_ID_FILE)

    site.spec["hosts"]["alpha"]["state"] = "lost"
    assert "recover or forget" in str(prune(site, "--yes", fails=True).exception)
    assert clerk.traces() == 6


def test_a_host_that_the_spec_lacks_must_be_named(fleets, servers):
    clerk = Clerk(site := fleets(), servers)
    give_up_alpha(site)
    del site.spec["hosts"]["alpha"]
    done = prune(site, "--yes")
    assert (done.stdout, f"left alone: {clerk.id}" in done.stderr) == (NOTHING, True)
    prune(site, "alpha", "--yes")
    assert clerk.traces() == 0
