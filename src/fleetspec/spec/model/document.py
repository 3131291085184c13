"""The top level of a spec."""

from typing import Annotated

from fleetspec.spec.model.base import REQUIRED, Many, Section, Table, scalar, setting
from fleetspec.spec.model.hosts import (
    Backup,
    Firecracker,
    Group,
    Guest,
    Host,
    Ingress,
    Metrics,
    Prices,
    Ssh,
    Stage,
    Storage,
)
from fleetspec.spec.model.images import Image
from fleetspec.spec.model.policies import (
    ConsistencyGroup,
    ReviewRule,
    RiskPolicy,
    SnapshotPolicy,
    SuspendPolicy,
)
from fleetspec.spec.model.tenants import Blueprint, Notify, Service, Tenant
from fleetspec.spec.model.words import HostName, Name
from fleetspec.spec.problems import shown

VERSION = 1


def _version(text: str) -> int:
    if text != str(VERSION):
        raise ValueError(
            f"{shown(text)} is not a format that this fleetspec reads; write 1, or upgrade"
        )
    return VERSION


class Document(Section):
    """A fleet. Its sections may be spread over several files."""

    version: Annotated[int, scalar(_version, "integer", type="integer", const=VERSION)] = setting(
        REQUIRED, "The format's version: 1."
    )
    name: Name = setting(
        REQUIRED, "The fleet's name. Snapshots are bound to it, so it cannot change."
    )
    firecracker: Firecracker = setting({}, "The release to run.")
    guest: Guest = setting({}, "How the guest system is built.")
    ssh: Ssh = setting({}, "Defaults for all hosts.")
    storage: Storage = setting({}, "Defaults for all hosts.")
    groups: Table[Name, Group] = setting({}, "By name. `default` always exists.")
    hosts: Table[HostName, Host] = setting({}, "By name. A fleet needs at least one.")
    rollout: Many[Stage] = setting(
        [], "Every group that has hosts, in order. Without it, each group is one wave, by name."
    )
    alerts: Notify | None = setting(None, "Where hosts report failures.")
    review: Table[Name, ReviewRule] = setting({}, "Rules for `diff`, by name.")
    images: Table[Name, Image] = setting({}, "By name.")
    blueprints: Table[Name, Blueprint] = setting({}, "By name.")
    tenants: Table[Name, Tenant] = setting({}, "By name.")
    suspend_policies: Table[Name, SuspendPolicy] = setting({}, "By name, beside the built-in ones.")
    snapshot_policies: Table[Name, SnapshotPolicy] = setting(
        {}, "By name, beside the built-in ones."
    )
    services: Table[Name, Service] = setting({}, "Services for any tenant, by name.")
    consistency_groups: Table[Name, ConsistencyGroup] = setting({}, "By name.")
    risk_policies: Table[Name, RiskPolicy] = setting({}, "By name. `standard` is built in.")
    ingress: Ingress | None = setting(None, "The door for applications.")
    metrics: Metrics | None = setting(None, "Where Prometheus reads each host.")
    backup: Backup | None = setting(None, "Copies off the hosts.")
    prices: Prices | None = setting(None, "For `simulate` and `cost`. Hosts are not sent them.")
