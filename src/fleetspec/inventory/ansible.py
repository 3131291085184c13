"""Reads an Ansible inventory through `ansible-inventory`, and writes a fleet as a dynamic one."""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import tools
from fleetspec.inventory.listing import Listing, Settings, spec_name
from fleetspec.spec import Fleet, Host, Position, Problem, SpecError
from fleetspec.spec.deploys import host_data

# A host is in one group of a spec. Its other groups become labels with this prefix.
GROUP_LABEL = "group/"

_PROGRAM = "ansible-inventory"
_STRICT = {
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1",
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "1",
}
_SSH = {
    "user": ("ansible_ssh_user", "ansible_user"),
    "port": ("ansible_ssh_port", "ansible_port"),
    "key": ("ansible_ssh_private_key_file", "ansible_private_key_file"),
}
_OVER_SSH = ("ssh", "smart", "paramiko", "paramiko_ssh", "mitogen_ssh")
_JUMP = re.compile(r"""(?:-J\s*|-o\s*["']?ProxyJump[= ])["']?([^\s"']+)["']?""", re.IGNORECASE)
_OWN_KEYS = ("capacity", "group", "host_key", "kvm", "labels", "peer_address")


def read(source: str, limit: str | None, directory: Path) -> Listing:
    """`directory` is where the spec's relative paths start."""
    text = Path(source).read_text(errors="replace") if os.path.isfile(source) else ""
    listing, listed = Listing(source, text), _listed(source, limit)
    variables = listed.pop("_meta", {}).get("hostvars", {})
    for name, groups in _groups_by_host(listed).items():
        own = variables.get(name, {})
        connection = str(own.get("ansible_connection", "ssh")).rpartition(".")[2]
        settings = _settings(listing, name, own, groups, directory)
        if connection not in _OVER_SSH:
            listing.note(name, f"is left out, as its connection is {connection[:40]}, not SSH")
        elif "{{" in json.dumps(list(_leaves(settings))):
            listing.note(name, f"is left out, as {_PROGRAM} fills in no template; write the values")
        else:
            listing.add(name, settings)
    listing.require_a_host()
    return listing


def dynamic_inventory(fleet: Fleet) -> dict[str, Any]:
    members = defaultdict(list)
    for host in fleet.living_hosts:
        labels = (label for label in host.labels if label.startswith(GROUP_LABEL))
        for group in {host.group, *(label.removeprefix(GROUP_LABEL) for label in labels)}:
            members[re.sub(r"\W", "_", group)].append(host.name)
    groups = {name: {"hosts": hosts} for name, hosts in sorted(members.items())}
    variables = {host.name: _as_text(_variables(fleet, host)) for host in fleet.living_hosts}
    everything = {"children": [name for name in groups if name != "all"], **groups.get("all", {})}
    return {**groups, "all": everything, "_meta": {"hostvars": variables}}


def _listed(source: str, limit: str | None) -> dict[str, Any]:
    if "," not in source and not os.path.exists(source):
        raise UsageError(f"{source}: does not exist; name an inventory's file or folder")
    if shutil.which(_PROGRAM) is None:
        raise FleetspecError(f"this machine lacks {_PROGRAM}; install ansible-core")
    command = [
        _PROGRAM,
        f"--inventory={source}",
        "--list",
        *([f"--limit={limit}"] if limit else []),
    ]

    def unwrapped(value: dict[str, Any]) -> Any:
        return value.get("__ansible_unsafe", value)

    # Its output can hold passwords, so the file has no name.
    with tempfile.TemporaryFile() as output:
        try:
            tools.run(*command, doing="list hosts", env=os.environ | _STRICT, stdout=output)
        except tools.ToolError as error:
            # Ansible quotes the file, so only the line's number is passed on.
            line = re.search(rf"{re.escape(os.path.basename(source))}:(\d+)", error.output)
            message = f"Ansible cannot list this; run `{shlex.join(command)}` to see why"
            raise SpecError(
                [Problem(Position(source, int(line[1]) if line else 1), message)]
            ) from None
        output.seek(0)
        return dict(json.load(output, object_hook=unwrapped))


def _groups_by_host(listed: dict[str, Any]) -> dict[str, list[str]]:
    """Return each host's groups, from the most deeply nested one."""
    depths: dict[str, dict[str, int]] = defaultdict(dict)
    paths: list[tuple[str, ...]] = [("all",)]
    for path in paths:  # It grows, and Ansible has refused any cycle.
        group = listed.get(path[-1], {})
        paths += ((*path, child) for child in group.get("children", ()))
        for host in group.get("hosts", ()):
            depths[host].update({name: depth for depth, name in enumerate(path)})
    return {
        host: sorted(own.keys() - {"all", "ungrouped"}, key=lambda name: (-own[name], name))
        for host, own in depths.items()
    }


def _settings(
    listing: Listing, name: str, variables: dict[str, Any], groups: list[str], directory: Path
) -> Settings:
    def first(*names: str) -> Any:
        return next((variables[each] for each in names if each in variables), None)

    ssh = {key: first(*names) for key, names in _SSH.items()}
    if isinstance(ssh["key"], str) and not ssh["key"].startswith(("/", "~", "{{")):
        ssh["key"] = os.path.relpath(ssh["key"], directory)
    options = " ".join(str(variables.get(f"ansible_ssh_{k}_args", "")) for k in ("common", "extra"))
    ssh["jump"] = found[1] if (found := _JUMP.search(options)) else None
    if _JUMP.sub("", options).strip():
        listing.note(name, "has SSH options that are not imported; put them in ~/.ssh/config")
    if first(
        "ansible_password", "ansible_ssh_pass", "ansible_become_password", "ansible_become_pass"
    ):
        listing.note(name, "has a password, which is not imported; use a key and passwordless sudo")
    own = {
        key: variables[f"fleetspec_{key}"] for key in _OWN_KEYS if f"fleetspec_{key}" in variables
    }
    group = own.pop("group", None) or (spec_name(groups[0]) if groups else None)
    labels = {f"{GROUP_LABEL}{each}": True for each in groups if spec_name(each) != group}
    given = own.pop("labels", {})
    address = first("ansible_ssh_host", "ansible_host") or name
    labels = labels | given if isinstance(given, dict) else given
    return {"address": address, "group": group, "ssh": ssh, "labels": labels, **own}


def _leaves(value: Any) -> Any:
    for each in value.values():
        yield from _leaves(each) if isinstance(each, dict) else [each]


def _variables(fleet: Fleet, host: Host) -> dict[str, Any]:
    ssh, options = host.ssh, []
    if ssh.jump:
        options += ["-o", f"ProxyJump={ssh.jump}"]
    if ssh.known_hosts:
        options += ["-o", f'UserKnownHostsFile="{ssh.known_hosts}"']
    if host.host_key:
        key = " ".join(host.host_key.split()[:2])
        options += ["-o", f"KnownHostsCommand=/bin/echo %H {key}"]
    given = {
        "ansible_host": host.address,
        "ansible_user": ssh.user,
        "ansible_port": ssh.port,
        "ansible_ssh_private_key_file": ssh.key and str(ssh.key),
        "ansible_ssh_common_args": shlex.join(options),
    }
    settings = {f"fleetspec_{key}": value for key, value in host_data(fleet, host).items()}
    return {key: value for key, value in given.items() if value} | settings


def _as_text(value: Any) -> Any:
    """Mark whatever Ansible would otherwise evaluate as a template."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    is_template = isinstance(value, str) and re.search(r"\{[{%#]|^#jinja2", value)
    return {"__ansible_unsafe": value} if is_template else value
