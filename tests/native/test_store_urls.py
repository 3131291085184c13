"""The URLs that a guest gets as the server's extensions change. A changed URL restarts an agent."""

import contextlib

from fleetspec.contract import control
from fleetspec.guest.secret_files import credentials
from tests.native.grouped import Clerk, Site
from tests.support.stores import Postgres, Redis
from tests.support.tools import Crm


def test_a_guest_with_memory_keeps_its_url_and_others_get_the_extension_schema(tmp_path):
    with (
        Postgres() as postgres,
        Redis() as redis,
        Crm().running() as crm,
        contextlib.closing(Site(tmp_path, postgres, redis, crm, ["alpha"])) as site,
    ):
        old = Clerk(site, "sales/clerk/1").with_a_past()
        old.scheduler.on(old.name, lambda host, instance: instance.commit(state="asleep"))
        before = old.given
        postgres.sql(
            "CREATE SCHEMA extensions AUTHORIZATION operator;"
            "ALTER EXTENSION vector SET SCHEMA extensions"
        )
        assert old.wake() == before
        assert old.sql("MEMORY", "SELECT count(*) FROM facts") == "2"

        assert Clerk(site, "sales/clerk/2").with_a_past().facts() == ["a", "b"]
        old.call(control.CHECKPOINT, snapshot="moved")
        old.call(control.RESTORE, snapshot="moved")
        old.wake()
        assert old.sql("VECTOR_INDEX", "SELECT '[1]'::vector") == "[1]"

    assert old.given["MEMORY_URL_ASYNCPG"].startswith("postgresql+asyncpg://")
    compared = credentials({f"FLEETSPEC_{name}": b"" for name in old.given})
    assert [*compared] == [f"FLEETSPEC_{n}_URL" for n in ("MEMORY", "MEMORY_2", "VECTOR_INDEX")]
