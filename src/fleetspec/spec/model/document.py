"""The top level of a spec."""

from typing import Annotated

from fleetspec.spec.model.base import REQUIRED, Many, OneOrMany, Section, Table, scalar, setting
from fleetspec.spec.model.callers import Notify, Operator
from fleetspec.spec.model.deploys import Deploys
from fleetspec.spec.model.expectations import Test
from fleetspec.spec.model.groups import ConsistencyGroup
from fleetspec.spec.model.hosts import (
    Backup,
    Failover,
    Firecracker,
    Group,
    Guest,
    Host,
    Ingress,
    Metrics,
    Ssh,
    Stage,
    Storage,
    Tracing,
)
from fleetspec.spec.model.images import Image
from fleetspec.spec.model.policies import ReviewRule, RiskPolicy, SnapshotPolicy, SuspendPolicy
from fleetspec.spec.model.prices import Prices
from fleetspec.spec.model.services import Service
from fleetspec.spec.model.tenants import Blueprint, Tenant
from fleetspec.spec.model.words import HostName, LocalPath, Name, Text
from fleetspec.spec.problems import shown

VERSION = 1


def _version(text: str) -> int:
    if text != str(VERSION):
        raise ValueError(
            f"{shown(text)} is not a format that this fleetspec reads; write 1, or upgrade"
        )
    return VERSION


class Document(Section):
    """A fleet. Its sections may be spread over several files.

    An included folder is read as a fleet's own is, with its `tenants/` and `.fleetspecignore`.
    Relative paths and secrets' commands start at that folder, or at an included file's own. A file
    that two includes reach is read once. Includes may nest 16 deep, and reach 10,000 files.

    `${var.NAME}` works in any value, and the key then gives the result its type. It needs quotes
    inside `{ }` and `[ ]`, and `$${var.` is that text itself. A variable is one value, and may use
    others. One that an included file sets is a default, which the including files may override.
    A missing or unused variable is an error.
    """

    version: Annotated[int, scalar(_version, "integer", type="integer", const=VERSION)] = setting(
        REQUIRED, "The format's version: 1."
    )
    name: Name = setting(
        REQUIRED, "The fleet's name. Snapshots are bound to it, so it cannot change."
    )
    include: OneOrMany[LocalPath] = setting([], "More files or folders of the spec, or globs.")
    vars: Table[Text, Text | None] = setting({}, "Values for `${var.NAME}`.")
    promote_from: LocalPath | None = setting(
        None, "Another fleet. This one then builds no image, and runs those that `promote` pins."
    )
    firecracker: Firecracker = setting({}, "The Firecracker release to run.")
    guest: Guest = setting({}, "How the guest system is built.")
    ssh: Ssh = setting({}, "The SSH settings of all hosts.")
    storage: Storage = setting({}, "The storage settings of all hosts.")
    groups: Table[Name, Group] = setting({}, "Groups of hosts. `default` always exists.")
    hosts: Table[HostName, Host] = setting({}, "The servers. A fleet needs at least one.")
    rollout: Many[Stage] = setting(
        [], "Every group with hosts, in order. By default each is one wave, in order of name."
    )
    deploys: Deploys = setting({}, "Your own pyinfra deploys, for all hosts.")
    checks: Many[LocalPath] = setting(
        [], "testinfra files for `verify`. Their tests get `host`, as root, and `host_data`."
    )
    tests: Table[Name, Test] = setting({}, "What the policies must decide, by name.")
    alerts: Notify | None = setting(None, "Where hosts report failures.")
    review: Table[Name, ReviewRule] = setting({}, "Rules for `diff`, by name.")
    images: Table[Name, Image] = setting({}, "The images that agents run.")
    blueprints: Table[Name, Blueprint] = setting({}, "Settings that agents can extend.")
    tenants: Table[Name, Tenant] = setting({}, "The owners of agents.")
    operators: Table[Name, Operator] = setting({}, "People who work with a token, by name.")
    suspend_policies: Table[Name, SuspendPolicy] = setting({}, "Additions to the built-in ones.")
    snapshot_policies: Table[Name, SnapshotPolicy] = setting({}, "Additions to the built-in ones.")
    services: Table[Name, Service] = setting({}, "Services for any tenant, by name.")
    consistency_groups: Table[Name, ConsistencyGroup] = setting({}, "State to capture together.")
    risk_policies: Table[Name, RiskPolicy] = setting({}, "Additions to the built-in `standard`.")
    ingress: Ingress | None = setting(None, "The listener that applications call.")
    metrics: Metrics | None = setting(None, "Where Prometheus reads each host.")
    tracing: Tracing | None = setting(None, "Where hosts send traces of requests.")
    backup: Backup | None = setting(None, "The bucket that hosts upload checkpoints to.")
    failover: Failover | None = setting(None, "Recovery from a lost host without an operator.")
    prices: Prices | None = setting(None, "For `simulate`, `cost`, the console and `auto`.")
