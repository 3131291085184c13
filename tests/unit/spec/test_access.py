"""Scopes, operators and `on_demand`: what a spec may say, and what a review flags."""

import pytest

from fleetspec import spec
from tests.support import shop, specs
from tests.unit.spec.test_defaults import findings, reviewed


def edited(path, value):
    content = section = shop.document()
    *parents, last = path.split(".")
    for key in parents:
        section = section[key]
    section[last] = value
    if value is None:
        del section[last]
    return content


BOX = "tenants.sales.agents.box"


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("ingress", None, "the operators have no ingress"),
        ("operators.viewer.role", "root", "viewer"),
        ("operators.viewer.tenants", [], "every tenant"),
        ("operators.viewer.tenants", ["sale"], "sales"),
        ("operators.viewer.token", [], "at least one"),
        ("tenants.sales.clients.web.scopes", [], "at least one"),
        ("tenants.sales.clients.web.scopes", ["write"], "manage"),
        (f"{BOX}.count", 2, "exclude each other"),
        (f"{BOX}.on_demand.images", ["nest"], "next"),
        (f"{BOX}.on_demand.sizes.large.memory", "64GiB", "it asks for 64GiB of memory"),
        (f"{BOX}.canary", {"image": "next", "share": "5%"}, "on_demand.images"),
        (f"{BOX}.self_service", ["fork"], "add `risk`"),
    ],
)
def test_a_mistake_is_named(path, value, words):
    with pytest.raises(spec.SpecError, match=words):
        specs.desired(edited(path, value))


@pytest.mark.parametrize(
    ("path", "value", "detail"),
    [
        ("operators.viewer.role", "admin", "is now admin of every tenant"),
        ("operators.outsider.tenants", ["other", "sales"], "is now admin of other, sales"),
        ("operators.outsider.tenants", None, "is now admin of every tenant"),
        (
            "operators.new",
            {"role": "viewer", "token": {"env": "N"}},
            "is now viewer of every tenant",
        ),
        ("tenants.sales.clients.old.scopes", ["call", "manage"], "gains the scope manage"),
        ("operators.admin.role", "viewer", None),
        ("operators.admin.tenants", ["sales"], None),
        ("tenants.sales.clients.web.scopes", ["read"], None),
    ],
)
def test_more_power_is_flagged(path, value, detail):
    expected = [("client_widened", detail)] if detail else []
    assert findings(shop.document(), edited(path, value)) == expected


def test_a_changed_size_is_a_restart():
    changed = edited(f"{BOX}.on_demand.sizes.large.vcpus", 1)
    assert "those of the size large: vcpus 2 -> 1" in str(reviewed(shop.document(), changed))


def test_a_host_gets_no_operator_of_tenants_that_it_lacks():
    content = edited("tenants.other.hosts", {"group": "far"})
    content["hosts"]["beta"]["group"], content["groups"] = "far", {"far": {}}
    content["tenants"]["sales"]["hosts"] = {"group": "default"}
    secrets = {name: " ".join(host.secrets) for name, host in specs.desired(content).items()}
    assert "outsider" in secrets["beta"] and "outsider" not in secrets["alpha"]
