"""Erasures and drills leave nothing in real stores, and tenants never meet there."""

# ruff: noqa: F811 (imported fixtures)

import asyncio
import json

import pytest
from redis import from_url

from fleetspec.contract import control, layout
from fleetspec.scheduler.groups import store_inventory
from fleetspec.scheduler.lifecycle import handshake, wake
from fleetspec.scheduler.system.errors import OperationError
from tests.native.grouped import Clerk
from tests.native.hosts import allowed_destinations
from tests.support.group_fixtures import (  # noqa: F401
    ONE,
    TWO,
    clerk,
    postgres,
    redis,
    site,
    sites,
)
from tests.support.stores import OPERATOR_PASSWORD


def test_erasure_names_a_store_that_is_down_and_finishes_later_without_the_spec(site, clerk):
    clerk.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    site.spec["tenants"]["sales"]["agents"] = {"other": {"image": "web"}}
    site.apply()
    site.redis.kill()
    [left] = clerk.call(control.ERASURE).unreached
    site.redis.start()
    assert "its data in memory_2" in left and OPERATOR_PASSWORD not in left
    assert clerk.id not in site.postgres.sql(r"\dn" "\n" r"\du") and not clerk.notes.exists()
    assert "still have data in a store" in clerk.scheduler.call(control.STATUS).problems[0]
    with from_url(site.redis.client_url) as keys:
        assert keys.keys(f"*{clerk.id}*")
        clerk.scheduler.do(store_inventory.erase_leftovers(clerk.scheduler.host))
        assert not keys.keys(f"*{clerk.id}*")
    assert clerk.scheduler.call(control.STATUS).problems == ()


def traces(site):
    """Every schema, role, key, user and file in the stores."""
    with from_url(site.redis.client_url, decode_responses=True) as keys:
        in_redis = {*keys.keys(), *keys.acl_users()}
    in_postgres = site.postgres.sql(
        "SELECT nspname FROM pg_namespace; SELECT rolname FROM pg_roles"
    )
    return {*in_redis, *in_postgres.split(), *site.root.glob("notes-*")}


@pytest.mark.parametrize("boots", [True, False])
def test_a_drill_keeps_the_live_password_and_leaves_no_copy(site, clerk, monkeypatch, boots):
    before, live, seen = traces(site), dict(clerk.given), []

    def act_as_its_guest(given):
        with from_url(given["MEMORY_2_URL"], decode_responses=True) as keys:
            seen.append(keys.lrange(given["MEMORY_2_PREFIX"] + "facts", 0, -1))
        writing = "INSERT INTO facts VALUES ('drilled'); TABLE facts"
        seen.append(site.postgres.sql(writing, given["MEMORY_URL"]).split())

    async def cold_start(host, drill, reason):
        seen.append(allowed_destinations(host, drill))
        given = {
            name.removeprefix("FLEETSPEC_"): value.decode().replace(
                layout.HOST_ADDRESS, "127.0.0.1"
            )
            for name, value in handshake.secrets(host, drill).items()
        }
        await asyncio.to_thread(act_as_its_guest, given)
        if not boots:
            raise OperationError("failed", "its VM ended")

    monkeypatch.setattr(wake, "cold_start", cold_start)
    assert clerk.call(control.DRILL, snapshot="then").coherent == boots
    assert seen == [(), ["a"], ["a", "drilled"]]
    assert traces(site) == before
    assert clerk.sql("MEMORY", "TABLE facts").split() == ["a", "b"]
    assert clerk.wake() == live


def test_an_erasure_leaves_nothing_of_an_instance_that_was_restored(site):
    neighbour = Clerk(site, TWO).with_a_past()
    before = traces(site)
    clerk = Clerk(site, ONE).with_a_past()
    clerk.call(control.RESTORE, snapshot="then")
    clerk.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    assert clerk.call(control.ERASURE).unreached == ()
    assert (traces(site), neighbour.facts()) == (before, ["a", "b"])


def test_a_sleeper_from_before_sslmode_and_erase_were_required_is_erased_whole(site):
    before = traces(site)
    clerk = Clerk(site, ONE).with_a_past()
    path = clerk.scheduler.host.storage.store_inventory / f"{clerk.id}.json"
    record = json.loads(path.read_text())
    for store in record["stores"].values():
        store |= {"url": store["url"].partition("?")[0], "erase": []}
    path.write_text(json.dumps(record))
    clerk.scheduler.on(ONE, lambda host, it: it.commit(quarantined=False))
    assert clerk.call(control.ERASURE).unreached == ()
    assert traces(site) == before


def test_tenants_and_agents_with_one_url_and_one_place_never_meet(site):
    sales = site.spec["tenants"]["sales"]
    sales["agents"]["twin"] = sales["agents"]["clerk"]
    site.spec["tenants"]["legal"] = {**sales, "key": {"env": "LEGAL_KEY"}}
    site.secrets["LEGAL_KEY"] = "l" * 32
    site.apply()
    first, *others = (Clerk(site, name) for name in (ONE, "sales/twin/1", "legal/clerk/1"))
    first.write("private")
    for other in others:
        other.write("own")
        with pytest.raises(AssertionError, match="permission denied"):
            other.sql("MEMORY", f"TABLE {first.given['MEMORY_SCHEMA']}.facts")
        with pytest.raises(Exception, match=r"(?i)no permissions"), other.keys() as keys:
            keys.lrange(first.given["MEMORY_2_PREFIX"] + "facts", 0, -1)
        assert other.facts() == ["own"]
    assert first.facts() == ["private"]
