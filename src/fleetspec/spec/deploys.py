"""Resolves each host's own deploys, and the fleet's checks. It runs none of their code."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fleetspec import resources
from fleetspec.spec.context import Context, frozen
from fleetspec.spec.fleet import Deploy, Deploys, Fleet, Host
from fleetspec.spec.model import deploys as model
from fleetspec.spec.transport import is_loopback
from fleetspec.spec.tree import KeyPath

# The keys of `host.data` that fleetspec sets. The stock pyinfra command also gets `fleet`.
SETTINGS = (
    *("fleet", "fleet_name", "address", "peer_address", "group", "labels", "state", "kvm"),
    *("vcpus", "memory", "disk", "storage_path", "ssh_user", "ssh_port", "ports"),
)
_FOLDERS = ("files", "tasks", "templates")
_PORTS = r"(?:[1-9][0-9]{0,4}(?:[ ,]+|$))*"
# The keys of `data` that the built-in deploys read, with their patterns and examples.
_BUILT_IN_DATA = {
    "firewall_tcp_ports": (_PORTS, '"9100 10050"'),
    "firewall_udp_ports": (_PORTS, "51820"),
    "storage_disk": (r"/dev/[\w.:@+/-]+", "/dev/disk/by-id/NAME"),
    "storage_unlock": (r"apply|boot", "`apply` or `boot`"),
}


def host_data(fleet: Fleet, host: Host) -> dict[str, object]:
    """Return what a deploy finds in `host.data`, other than its secrets."""
    ingress, metrics, ports = fleet.ingress, fleet.metrics, {}
    if ingress and not (ingress.address and is_loopback(ingress.address)):
        ports["ingress"] = ingress.port
    if ingress and len(fleet.hosts) > 1:
        ports["peer"] = ingress.peer_port
    if metrics and not is_loopback(metrics.address):
        ports["metrics"] = metrics.port
    copied = ("address", "peer_address", "group", "state", "kvm")
    return {
        **host.deploys.data,
        **{key: getattr(host, key) for key in copied},
        **dict(host.capacity),
        "fleet_name": fleet.name,
        "labels": dict(host.labels),
        "storage_path": host.storage.path,
        "ssh_user": host.ssh.user,
        "ssh_port": host.ssh.port,
        "ports": ports,
    }


def resolve_checks(context: Context) -> Mapping[str, str]:
    """Return the digest of each file of checks, by its path from the fleet's directory."""
    return _digests(
        (os.path.normpath(written), file)
        for index, written in enumerate(context.document.checks)
        if (file := _existing(context, written, ("checks", index)))
    )


class DeployResolver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._files_beside = functools.cache(self._digest_folder)

    def of_host(self, name: str) -> Deploys:
        context = self._context
        data: dict[str, str] = {}
        secrets = {}
        stages: dict[str, list[Deploy | None]] = {"before": [], "after": []}
        for at, given in _layers(context, name).items():
            self._check_data(at, given)
            data |= given.data
            for key, secret in given.secrets.items():
                secrets[key] = context.secret_text(secret, (*at, "secrets", key))
            for stage, found in stages.items():
                for index, written in enumerate(getattr(given, stage)):
                    found.append(self._deploy(written, (*at, stage, index)))
        before, after = (tuple(filter(None, found)) for found in stages.values())
        deploys = Deploys(before, after, frozen(data.items()), frozen(secrets.items()))
        self._check_together(name, deploys)
        return deploys

    def _deploy(self, written: str, at: KeyPath) -> Deploy | None:
        if written in model.BUILT_IN:
            if written == model.ENCRYPTED_STORAGE and "before" not in at[-2:]:
                message = (
                    f"`{written}` must mount the storage before it is used; put it in `before`"
                )
                self._context.report.add(at, message)
            path = resources.shipped("deploys") / "optional" / f"{written.replace('-', '_')}.py"
            return Deploy(written, path, {})
        file = _existing(self._context, written, at)
        name = os.path.normpath(written)
        return Deploy(name, file, self._files_beside(os.path.dirname(name))) if file else None

    def _digest_folder(self, folder: str) -> Mapping[str, str]:
        """Return the digest of each file that a deploy in this folder may be expected to read."""
        top = self._context.locate_input(self._context.local_path(folder or "."))
        paths = [*top.glob("*.py"), *(p for name in _FOLDERS for p in (top / name).rglob("*"))]
        return _digests(
            (os.path.join(folder, path.relative_to(top)), path)
            for path in sorted(paths)
            if path.is_file() and "__pycache__" not in path.parts
        )

    def _check_data(self, at: KeyPath, given: model.Deploys) -> None:
        report = self._context.report
        for section, names in (("data", given.data), ("secrets", given.secrets)):
            for key in names.keys() & set(SETTINGS):
                report.add((*at, section, key), f"fleetspec sets `{key}`; choose another name")
        for key, value in given.data.items():
            pattern, example = _BUILT_IN_DATA.get(key, ("(?s).*", ""))
            ports = re.findall(r"[0-9]+", value) if pattern is _PORTS else []
            if not re.fullmatch(pattern, value) or any(int(port) > 65535 for port in ports):
                report.add((*at, "data", key), f"`{key}` is not valid; write it as {example}")

    def _check_together(self, host: str, deploys: Deploys) -> None:
        report, at = self._context.report, ("hosts", host)
        for key in deploys.data.keys() & deploys.secrets.keys():
            report.add(at, f"the deploys of {host} have `{key}` in `data` and `secrets`; keep one")
        if any(each.name == model.ENCRYPTED_STORAGE for each in deploys.before):
            if "storage_disk" not in deploys.data:
                example = "deploys: {data: {storage_disk: /dev/disk/by-id/NAME}}"
                report.add(at, f"{host} names no disk to encrypt; add {example}")
            if "storage_key" not in deploys.secrets:
                example = "deploys: {secrets: {storage_key: {env: NAME}}}"
                report.add(at, f"{host} has no passphrase for its storage; add {example}")


def check_unused(context: Context, hosts: Mapping[str, Host]) -> None:
    """Refuse `data` and `secrets` that no deploy could read."""
    if any(host.deploys.every for host in hosts.values()) or context.report.problems:
        return
    for at, given in _layers(context).items():
        if given.data or given.secrets:
            context.report.add(at, "no deploy reads this; add `before` or `after`")


def _layers(context: Context, host: str | None = None) -> dict[KeyPath, model.Deploys]:
    """Return the `deploys` sections by their place, widest first: all, or those of one host."""
    document = context.document
    hosts = [host] if host else list(document.hosts)
    groups = {document.hosts[host].group} & document.groups.keys() if host else document.groups
    return {
        ("deploys",): document.deploys,
        **{("groups", name, "deploys"): document.groups[name].deploys for name in groups},
        **{("hosts", name, "deploys"): document.hosts[name].deploys for name in hosts},
    }


def _existing(context: Context, written: str, at: KeyPath) -> Path | None:
    path = context.locate_input(context.local_path(written))
    if not path.is_file():
        context.report.add(at, f"`{written}` is not a file; correct the path")
        return None
    return path


def _digests(files: Iterable[tuple[str, Path]]) -> dict[str, str]:
    digests = {}
    for name, path in files:
        with path.open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
