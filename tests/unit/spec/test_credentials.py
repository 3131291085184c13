"""New keys and tokens must be strong and distinct. Those that a host has go on working."""

import base64
import hashlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fleetspec.planning.credential_checks import CredentialChecks
from fleetspec.planning.release import WantedRelease
from fleetspec.spec.credentials import weakness
from tests.support.specs import desired, document, load

WEAK = b"passwordpassword"


def strong(seed):
    return hashlib.sha256(str(seed).encode()).hexdigest().encode()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (b"a" * 16, "fewer than 32"),
        (strong(0)[:31], "fewer than 32"),
        (strong(0)[:16].center(40), "fewer than 32"),
        (b"a" * 64, "repetitive"),
        (WEAK * 4, "repetitive"),
        (b"0123456789abcdef" * 2, "repetitive"),
        (b"secret-" + b"0" * 40, "repetitive"),
    ],
)
def test_a_value_that_could_be_guessed_is_weak(value, words):
    assert words in weakness(value)


def test_random_values_are_strong():
    for seed in range(2000):
        value = strong(seed)
        assert weakness(value[:32]) is None
        assert weakness(base64.b64encode(bytes.fromhex(value.decode())[:24]) + b"\n") is None


def fleet_with(keys=("SALES",)):
    tenant = {
        "key": [{"env": name} for name in keys],
        "clients": {"web": {"tokens": {"env": "WEB"}}},
        "approvers": {"ops": {"members": {"ann": {"token": {"env": "ANN"}}}}},
    }
    content = document({"clerk": {"secrets": {"API": {"env": "API"}}}}, tenant=tenant, ingress={})
    content["tenants"]["other"] = {"key": {"env": "OTHER"}, "agents": {"bot": {"image": "web"}}}
    content["operators"] = {"night": {"role": "viewer", "token": {"env": "NIGHT"}}}
    return content


def values_of(wanted, given):
    """A host gets a digest of an operator's token, and `plan` reads the token too."""
    sent = wanted.secrets.values()
    references = (*sent, *(replace(ref, derived="") for ref in sent))
    return {ref: given.get(ref.source[0], strong(ref.source)) for ref in references}


def host_with(**given):
    wanted = desired(fleet_with())["alpha"]
    values = values_of(wanted, given)
    by_path = {path: values[reference] for path, reference in wanted.secrets.items()}
    release = WantedRelease.make(wanted.config, {}, by_path, b"digest key", {})
    return SimpleNamespace(listing=release.listing, digest_key=b"digest key")


def refusals(*hosts, keys=("SALES",), **given):
    wanted = desired(fleet_with(keys))["alpha"]
    checks = CredentialChecks(load(fleet_with(keys)), values_of(wanted, given), hosts)
    return checks.refusals(wanted.secrets)


def test_strong_and_distinct_values_pass():
    assert refusals() == []
    assert refusals(API=b"short") == []


@pytest.mark.parametrize(
    ("name", "what"),
    [
        *(("SALES", "tenant sales"), ("WEB", "client sales/web")),
        *(("ANN", "approver sales/ops/ann"), ("NIGHT", "operator night")),
    ],
)
def test_a_weak_value_is_refused_unless_a_host_has_it(name, what):
    new_host = SimpleNamespace(listing={}, digest_key=None)
    [message] = refusals(new_host, host_with(), **{name: WEAK})
    assert "fleet.yaml:" in message and f"{what} has fewer than 32" in message
    assert WEAK.decode() not in message
    assert refusals(new_host, host_with(**{name: WEAK}), **{name: WEAK}) == []


def test_a_weak_key_can_be_rotated_out():
    assert refusals(keys=("NEW", "SALES"), SALES=WEAK) == []
    assert refusals(host_with(SALES=WEAK), keys=("SALES", "NEW"), SALES=WEAK) == []


def test_a_tenant_cannot_take_the_key_of_another():
    same = strong("same")
    [message] = refusals(host_with(SALES=same), SALES=same, OTHER=b" " + same)
    assert "the key of the tenant other equals the key of the tenant sales" in message
    assert refusals(host_with(SALES=same, OTHER=same), SALES=same, OTHER=same) == []


def test_an_agent_cannot_get_a_copy_of_an_operators_secret():
    same = strong("same")
    [message] = refusals(API=same, WEB=same)
    assert "the secret API of sales/clerk equals a token of the client sales/web" in message
