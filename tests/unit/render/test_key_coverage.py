"""Every key of the format changes what a host gets, or is listed here as the operator's alone."""

import contextlib
import copy
import fnmatch
import functools
from typing import Literal, get_args, get_origin

import pytest
import yaml
from pydantic import ValidationError

from fleetspec import spec
from fleetspec.contract.host import Limits
from fleetspec.render import desired
from fleetspec.spec.conversion import by_name
from fleetspec.spec.model.base import Section
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.secret import Secret
from tests.support import specs
from tests.support.command import CHECKOUT

OPERATOR_ONLY = (
    # These say how to reach hosts, and in which order to change them.
    *("Ssh.*", "Stage.*", "Host.host_key"),
    # These decide placement, reviews and cost estimates.
    *("Capacity.*", "Storage.overcommit", "ReviewRule.*", "Prices.host_month", "Host.price_month"),
    # These are inputs of builds. Hosts get the artifacts.
    *("Guest.*", "Debian.*", "Registry.*", "Firecracker.archive", "Firecracker.sha256"),
    *("Build.*", "Image.build_secrets"),
    # These say which files make up the spec, and which code runs beside fleetspec's.
    *("Document.include", "Document.vars", "Document.promote_from", "Document.checks", "Deploys.*"),
    *("Test.*", "Call.*"),
    # These only decide what validation accepts.
    *("Document.version", "Firecracker.allow_unsupported", "Store.shared", "*.insecure"),
)
# A key is set to each of these in turn, until the spec is valid and a host's files differ.
VALUES = [
    *("7m", "768MiB", "17", "3", "true", "other", "/other", "192.0.2.77", "https://other.example"),
    *({"env": "OTHER"}, {"A": "other"}, {"A": {"env": "OTHER"}}, ["other"], None),
]
# These keys need a particular value, or a change to the keys beside them.
EDITS = {
    "Agent.extends": {"extends": "guide"},
    "Agent.image": {"image": "shell"},
    "Canary.image": {"image": "third"},
    "Canary.share": {"share": "25%"},
    "Canary.keys": {"keys": ["2"]},
    "Agent.suspend": {"suspend": "batch"},
    "Agent.persist": {"persist": ["/other"]},
    "Agent.risk": {"risk": "careful"},
    "Client.agents": {"agents": ["sweeper"]},
    "Operator.tenants": {"tenants": ["tours"]},
    "Client.scopes": {"scopes": ["read"]},
    "Agent.self_service": {"self_service": ["fork"]},
    "SuspendPolicy.delay_budget": {"idle_after": "auto", "delay_budget": "2%"},
    "WriteLog.durable": {"durable": "bucket"},
    "Prices.currency": {"currency": "EUR"},
    "Tracing.sample": {"sample": "25%"},
    "Agent.public_ports": {"public_ports": ["80"]},
    "RiskRule.command": {
        "command": "rm *",
        "service": None,
        "kind": None,
        "method": None,
        "path": None,
        "tool": None,
    },
    "RiskRule.writes": {
        "writes": "/x",
        "service": None,
        "kind": None,
        "method": None,
        "path": None,
        "tool": None,
    },
    "OnDemand.images": {"images": ["third"]},
    "Metrics.address": {"address": "::1"},
    "Selector.group": {"group": "east"},
    "Approval.by": {"by": "keepers"},
    "Approver.public_key": {"public_key": "ssh-ed25519 AAAAother"},
    "Backup.url": {"url": "s3://other/fleet"},
    "Backup.instance_role": {"instance_role": "true", "access_key": None, "secret_key": None},
    "Drill.sample": {"sample": "25%"},
    "Firecracker.version": {"version": "1.16.2"},
    "Host.group": {"group": "default"},
    "Host.labels": {"labels": {"wing": "west"}},
    "Group.labels": {"labels": {"wing": "west"}},
    "Store.service": {"service": "notes"},
    "Store.prefix": {"prefix": "other{instance}"},
    "Store.database": {"database": "other_{instance}"},
    "Store.schema_name": {"schema": "other_{instance}"},
    **{
        f"Store.{key}": {key: ["other", "{instance}"]}
        for key in ("capture", "restore", "fingerprint", "erase")
    },
}


def full_fleet():
    """Return a spec in which an agent or a host uses every kind of section."""
    text = (CHECKOUT / "tests" / "support" / "everything.yaml").read_text()
    fleet = yaml.load(text, yaml.BaseLoader)
    tenant, secret = fleet["tenants"]["tours"], {"env": "SECRET"}
    fleet["metrics"], fleet["tracing"] = {}, {"endpoint": "https://traces.example"}
    fleet["prices"] |= {"memory_gib_hour": "1", "storage_gib_month": "1"}
    fleet["prices"]["models"] = {"*": {"input": "1", "output": "1"}}
    tenant["agents"]["guide"]["per_user"]["budget"] = {}
    fleet["alerts"] |= {"format": "pagerduty", "routing_key": secret}
    fleet["groups"]["spare"] = {"labels": {"wing": "east"}}
    fleet["rollout"].append({"group": "spare"})
    fleet["hosts"]["three"] = specs.host("three", group="spare", capacity={"vcpus": "8"})
    fleet["hosts"]["four"] = specs.host("four", labels={"wing": "east"}, capacity={"vcpus": "8"})
    fleet["hosts"]["five"] = specs.host(
        "five", group="east", labels={"wing": "north"}, capacity={"vcpus": "8"}
    )
    tenant["hosts"]["group"].append("spare")
    oauth = {"token_url": "https://login.example", "client_id": "id", "client_secret": secret}
    fleet["services"]["crm"] = {"url": "https://crm.example", "oauth": oauth}
    fleet["services"]["notes"] = {"kind": "mcp", "url": "https://notes.example"}
    commands = {key: [key, "{instance}"] for key in ("capture", "restore", "fingerprint", "erase")}
    fleet["consistency_groups"]["recall"]["memory"].append({"type": "command", **commands})
    fleet["consistency_groups"]["recall"]["memory"].append({"type": "chroma", "url": secret})
    tenant["approvers"]["keepers"] = copy.deepcopy(tenant["approvers"]["curators"])
    tenant["agents"]["guide"]["services"].append("crm")
    tenant["agents"]["sweeper"]["limits"] = {}
    fleet["risk_policies"]["careful"]["classifier"] = {"url": "https://judge.example"}
    fleet["images"]["third"] = {"oci": "images.example/third:1"}
    canary = {"image": "shell", "share": "10%"}
    tenant["agents"]["crowd"] = {"image": "guide", "count": "2", "canary": canary}
    on_demand = {"max": "9", "sizes": {"large": {"vcpus": "2"}}}
    tenant["agents"]["box"] = {"image": "guide", "on_demand": on_demand}
    fleet["operators"] = {"night": {"role": "viewer", "token": {"env": "NIGHT"}}}
    return fleet


def types_in(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


def keys_of(kind):
    """Yield each key that holds a value rather than more keys, in a section or below it."""
    for name, field in kind.model_fields.items():
        classes = [each for each in types_in(field.annotation) if isinstance(each, type)]
        inner = [each for each in classes if issubclass(each, Section) and each is not Secret]
        for each in inner:
            yield from keys_of(each)
        if not inner and kind.__name__ != "Blueprint":  # an agent has all of a blueprint's keys
            yield f"{kind.__name__}.{name}", field


def written_sections(model, written):
    """Yield each section's class name, with the mapping in which it is written."""
    if isinstance(model, Section) and isinstance(written, dict):
        yield type(model).__name__, written
        for name, field in type(model).model_fields.items():
            yield from written_sections(getattr(model, name), written.get(field.alias or name))
    elif isinstance(model, dict) and written:
        for name, child in model.items():
            yield from written_sections(child, written[name])
    elif type(model) is tuple and written:
        items = written if isinstance(written, list) else [written]
        for child, item in zip(model, items, strict=True):
            yield from written_sections(child, item)


KEYS = dict(keys_of(Document))
FOR_HOSTS = [key for key in KEYS if not any(fnmatch.fnmatch(key, p) for p in OPERATOR_ONLY)]


@pytest.fixture(scope="module")
def unchanged():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(desired, "Templates", functools.cache(desired.Templates))  # for speed
        yield specs.desired(full_fleet())


def variants(key):
    """Yield the full fleet with one key changed, in each place and to each candidate value."""
    (kind, name), field, fleet = key.split("."), KEYS[key], full_fleet()
    literals = (each for each in types_in(field.annotation) if get_origin(each) is Literal)
    values = [choice for literal in literals for choice in get_args(literal)] or VALUES
    edits = [EDITS[key]] if key in EDITS else [{field.alias or name: value} for value in values]
    for found, section in list(written_sections(Document.model_validate(fleet), fleet)):
        original = dict(section)
        for edit in edits if found == kind else ():
            section.update(edit)
            yield fleet
            section.clear()
            section.update(original)


@pytest.mark.parametrize("key", FOR_HOSTS)
def test_a_key_reaches_a_host(key, unchanged):
    for fleet in variants(key):
        with contextlib.suppress(ValidationError, spec.SpecError):
            Document.model_validate(fleet)  # rejects most values much sooner than a load does
            if specs.desired(fleet) != unchanged:
                return
    pytest.fail(f"no value of {key} changed a host; render it, or add it to OPERATOR_ONLY")


@pytest.mark.parametrize("pattern", [*OPERATOR_ONLY, *EDITS])
def test_a_listed_key_exists(pattern):
    assert fnmatch.filter(KEYS, pattern)


def test_a_field_without_a_source_does_not_get_its_default():
    with pytest.raises(AttributeError, match="network_throughput"):
        by_name(Limits, object(), disk_throughput=1, disk_operations=1)
