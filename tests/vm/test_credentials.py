"""The strength of keys, judged against a real host's digests. tests/unit has the other cases."""

import pytest

from fleetspec.contract import layout
from tests.support.waiting import fails

pytestmark = [pytest.mark.full, pytest.mark.needs("notes")]

WEAK = "passwordpassword"
REFUSAL = "the key of the tenant other has fewer than 32 characters"


def test_plan_refuses_a_weak_key_unless_the_host_has_it(lab, host):
    path = f"{layout.CURRENT}/{layout.tenant_keys_dir('other')}/0"
    original = host.sh(f"cat {path}")
    with lab.restoring_fleet():
        with lab.edit() as fleet:
            tenant = fleet["tenants"]["other"]
            older = tenant["key"] if isinstance(tenant["key"], list) else [tenant["key"]]
            tenant["key"] = [{"env": "WEAK_KEY"}, *older]
        said = fails(lab, "plan", env={"WEAK_KEY": WEAK})
        assert REFUSAL in said and WEAK not in said
        try:
            # An earlier release would have accepted it. The scheduler does not reread the file.
            host.sh(f"cat > {path}", input=WEAK)
            assert REFUSAL not in lab.run("plan", env={"WEAK_KEY": WEAK}).stdout
        finally:
            host.sh(f"cat > {path}", input=original)
