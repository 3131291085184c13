"""Resolves each host's settings, the rollout and the Firecracker release."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleetspec.spec import releases
from fleetspec.spec.context import Context, frozen, written
from fleetspec.spec.conversion import by_name
from fleetspec.spec.deploys import DeployResolver
from fleetspec.spec.fleet import Firecracker, Host, Ingress, Ssh
from fleetspec.spec.model import hosts as model
from fleetspec.spec.model.tenants import Selector
from fleetspec.spec.problems import shown, suggest
from fleetspec.spec.tree import KeyPath

_SSH_FILES = ("key", "known_hosts")


def resolve_firecracker(context: Context) -> Firecracker:
    given, report = context.document.firecracker, context.report
    official = releases.CHECKSUMS.get(given.version, {}).get("x86_64", "")
    if not report.is_damaged("firecracker"):
        at = ("firecracker", "version")
        if (flaw := releases.flaw(given.version)) and not given.allow_unsupported:
            report.add(
                at,
                f"Firecracker {given.version} {flaw}; "
                f"use {releases.DEFAULT_VERSION}, or set `allow_unsupported: true`",
            )
        if not official and not (given.archive and given.sha256):
            report.add(
                at,
                f"no checksum is known for Firecracker {given.version}; "
                f"give `archive` and `sha256`, or use {releases.DEFAULT_VERSION}",
            )
    archive: Path | str | None = given.archive
    if given.archive and "://" not in given.archive:
        archive = context.local_path(given.archive)
    return Firecracker(given.version, archive, (given.sha256 or official).lower())


def resolve_hosts(context: Context) -> Mapping[str, Host]:
    document, report = context.document, context.report
    if not document.hosts and not report.is_damaged("hosts"):
        report.add(("hosts",), "the fleet has no hosts; add one under `hosts`")
    groups = {model.DEFAULT_GROUP: model.Group(), **document.groups}
    usual_price = document.prices.host_month if document.prices else None
    hosts, deploys = [], DeployResolver(context)
    endpoints: dict[object, str] = {}
    for name, given in document.hosts.items():
        group = context.look_up("groups", groups, given.group, ("hosts", name, "group"))
        if group is None:
            report.mark_damaged(("hosts", name))
            group = model.Group()
        ssh = written(document.ssh, group.ssh, given.ssh)
        files: dict[str, Any] = {k: context.local_path(ssh[k]) for k in _SSH_FILES if ssh.get(k)}
        host = by_name(
            Host,
            given,
            name=name,
            peer_address=given.peer_address or given.address,
            labels=frozen((group.labels | given.labels).items()),
            ssh=Ssh(**(ssh | files)),
            ssh_as_written=frozen(ssh.items()),
            storage=document.storage.model_copy(update=written(group.storage, given.storage)),
            price_month=usual_price if given.price_month is None else given.price_month,
            deploys=deploys.of_host(name),
        )
        endpoint = (host.address.lower(), host.ssh.port or 22, host.ssh.jump)
        if endpoints.setdefault(endpoint, name) != name and not report.is_damaged("hosts"):
            report.add(
                ("hosts", name, "address"),
                f"{name} has the same address and port as {endpoints[endpoint]}; "
                "list each server once",
            )
        if not host.usable_disk:
            message = f"`storage.reserve` leaves {name} no disk; lower it, or raise the capacity"
            report.add(("hosts", name, "capacity", "disk"), message)
        hosts.append((name, host))
    return frozen(hosts)


def resolve_rollout(context: Context, hosts: Mapping[str, Host]) -> tuple[model.Stage, ...]:
    stages, report = context.document.rollout, context.report
    used = sorted({host.group for host in hosts.values()})
    if not stages:
        return tuple(model.Stage(group=group) for group in used)
    known = _group_names(context)
    listed: set[str] = set()
    for index, stage in enumerate(stages):
        at = ("rollout", index, "group")
        context.expect(stage.group, known, "groups", at)
        if stage.group in listed:
            report.add(at, f"the group `{stage.group}` is in the rollout twice; keep one")
        listed.add(stage.group)
    for group in used:
        if group not in listed and group in known and listed <= known:
            report.add(
                ("rollout",),
                f"the rollout leaves out the group `{group}`, so its hosts would never change; "
                f"add `- {{group: {group}}}`",
            )
    return stages


def select_hosts(
    context: Context, hosts: Mapping[str, Host], selector: Selector, at: KeyPath
) -> tuple[str, ...]:
    for group in selector.group:
        context.expect(group, _group_names(context), "groups", (*at, "group"))
    matched = tuple(
        host.name
        for host in hosts.values()
        if (not selector.group or host.group in selector.group)
        and selector.labels.items() <= host.labels.items()
    )
    reported = context.report.is_damaged("hosts") or set(selector.group) - _group_names(context)
    if hosts and not matched and not reported:
        context.report.add(at, _why_nothing_matches(hosts, selector))
    return matched


def _group_names(context: Context) -> set[str]:
    return {model.DEFAULT_GROUP, *context.report.source.names("groups")}


def _why_nothing_matches(hosts: Mapping[str, Host], selector: Selector) -> str:
    for label, value in selector.labels.items():
        values = {host.labels[label] for host in hosts.values() if label in host.labels}
        if not values:
            labels = {name for host in hosts.values() for name in host.labels}
            return f"no host has the label `{label}`; {suggest(label, labels, 'add it to one')}"
        if value not in values:
            return f"no host's `{label}` is {shown(value)}; {suggest(value, values)}"
    return "no host matches this selector; widen it, or add such a host"


def resolve_metrics(context: Context, hosts: Mapping[str, Host]) -> model.Metrics | None:
    given = context.document.metrics
    if given and given.address == model.PEER_ADDRESS:
        for host in hosts.values():
            try:
                ipaddress.ip_address(host.peer_address)
            except ValueError:
                if host.state != "lost" and not context.report.is_damaged("hosts", host.name):
                    context.report.add(
                        ("hosts", host.name, "peer_address"),
                        f"the metrics listen on the `peer_address` of {host.name}, which is a "
                        "name; set it to one of that host's own IP addresses",
                    )
    return given


def resolve_ingress(context: Context) -> Ingress | None:
    given, metrics = context.document.ingress, context.document.metrics
    if given is None:
        return None
    if metrics and metrics.port == given.port:
        context.report.add(("metrics", "port"), "the ingress has this port; pick another")
    taken = (given.port, metrics and metrics.port)
    if given.peer_port and given.peer_port in taken:
        context.report.add(("ingress", "peer_port"), "the spec uses this port twice; pick another")
    near = (given.port + step for step in (1, 2, -1, -2))
    peer_port = given.peer_port or next(p for p in near if p not in taken and p < 2**16)
    if given.tls is None:
        return by_name(Ingress, given, address=given.address or "127.0.0.1", peer_port=peer_port)
    cert, key = (context.secret(secret, ("ingress", "tls", name)) for name, secret in given.tls)
    return by_name(Ingress, given, tls=(cert, key), peer_port=peer_port)
