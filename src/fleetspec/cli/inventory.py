"""The commands `import`, `inventory` and `host scan`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from fleetspec.cli import completion, display, queries
from fleetspec.cli.options import HERE, FleetPath, Verbose, argument, flag, option
from fleetspec.errors import FleetspecError, UsageError

if TYPE_CHECKING:
    from fleetspec.inventory.merge import Merge


def register(app: typer.Typer) -> None:
    app.command("import")(import_hosts)
    app.command()(inventory)


def import_hosts(
    ansible: Annotated[
        str | None, option("INVENTORY", "Whatever `ansible-inventory -i` takes.")
    ] = None,
    limit: Annotated[str | None, option("PATTERN", "With --ansible: only these hosts.")] = None,
    terraform: Annotated[
        str | None, option("FILE", "What `terraform output -json` printed, or `-` to read it.")
    ] = None,
    output: Annotated[
        str | None, option("NAME", "With --terraform: by default `hosts`, or the only output.")
    ] = None,
    fleet: FleetPath = HERE,
) -> None:
    """Write `hosts` and `groups` from Ansible's or Terraform's list of servers.

    New hosts go to the file that has `hosts`, or to hosts.yaml. Run again, it follows the source,
    keeps comments and whatever you edited or deleted, and removes no host. Commit
    `.fleetspec-imports.json`, by which it tells your edits from the source's.

    From Ansible, it takes each host's address, user, port, key file and ProxyJump. The host's most
    deeply nested group becomes its `group`, and each other one a label `group/NAME`. The variables
    `fleetspec_group`, `fleetspec_labels`, `fleetspec_capacity`, `fleetspec_host_key`,
    `fleetspec_peer_address` and `fleetspec_kvm` set those keys.

    Terraform's output is a map by name, or a list, of addresses or of objects. An object has one of
    `address`, `public_ip`, `ipv4_address`, `access_public_ipv4`, `ip` and `private_ip`. It may
    have `name` and a host's other keys. `private_ip` is the default of `peer_address`.
    """
    from fleetspec.inventory import ansible as from_ansible
    from fleetspec.inventory import terraform as from_terraform
    from fleetspec.inventory.merge import Merge

    if bool(ansible) == bool(terraform) or (limit and terraform) or (output and ansible):
        raise UsageError("give --ansible with any --limit, or --terraform with any --output")
    merge = Merge(fleet)
    if ansible:
        listing = from_ansible.read(ansible, limit, merge.directory)
        origin = f"ansible {os.path.relpath(ansible, merge.directory)}"
    else:
        listing, origin = from_terraform.read(terraform or "", output), f"terraform {output or ''}"
    display.warn(*map(str, listing.notes))
    merge.add(origin.strip(), listing.hosts, is_whole=not limit)
    if _save(merge):
        print("Run `fleetspec host scan` for new hosts' keys and capacity.")


def inventory(
    host: Annotated[str | None, option("NAME", "Only this host's variables.")] = None,
    _: Annotated[bool, flag("--list", "All hosts, which is the default.")] = False,
    fleet: FleetPath = HERE,
) -> None:
    """Print the hosts as an Ansible dynamic inventory. It holds no secret.

    Each host has its SSH settings, its pinned key, and its `host.data` as `fleetspec_*` variables.
    For `ansible -i`, write a script that runs `fleetspec inventory -f PATH "$@"`.
    """
    from fleetspec.inventory import ansible

    listed = ansible.dynamic_inventory(queries.load(fleet))
    display.print_json(listed if host is None else listed["_meta"]["hostvars"].get(host, {}))


def scan(
    names: Annotated[
        list[str] | None,
        argument(
            "[HOST]...", "Hosts, groups or globs. By default, all.", completion.hosts_and_groups
        ),
    ] = None,
    fingerprint: Annotated[
        list[str] | None,
        option("SHA256:...", "Trust a key with this fingerprint. May be repeated."),
    ] = None,
    yes: Annotated[bool, flag("--yes", "Trust whichever keys the hosts show now.")] = False,
    fleet: FleetPath = HERE,
    _: Verbose = False,
) -> None:
    """Write each host's `capacity`, and its `host_key` once you have confirmed the fingerprint.

    Compare it with `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` on the server's console. A
    key that differs from a known one is always an error. The disk is the volume of the storage
    path, so scan again after you mount another. Values that you wrote or edited stay.
    """
    from concurrent.futures import ThreadPoolExecutor

    from fleetspec.inventory import scan as scanner
    from fleetspec.inventory.merge import Merge
    from fleetspec.placement.selection import select
    from fleetspec.spec.access import load_hosts

    living = {name: host for name, host in load_hosts(fleet).items() if host.state != "lost"}
    merge, failures = Merge(fleet), {}
    found: dict[str, dict[str, object]] = {}
    with ThreadPoolExecutor(32) as pool:
        selected = sorted(select(living.values(), names or (), "HOST"))
        looks = {name: pool.submit(scanner.look, living[name]) for name in selected}
    for name, look in looks.items():
        try:
            key, capacity = look.result()
            shown = scanner.fingerprint(key)
            print(
                f"{name}: {key.split()[0]} {shown} ({'known' if capacity else 'new'})", flush=True
            )
            if capacity:
                found[name] = {"capacity": capacity}
                continue
            if fingerprint and shown not in fingerprint:
                raise FleetspecError("no --fingerprint is that of its key; check the server")
            queries.confirm("Is that the fingerprint on its console?", yes or bool(fingerprint))
            found[name] = {"host_key": key, "capacity": scanner.capacity(living[name], key)}
        except FleetspecError as error:
            failures[name] = f"{name}: {getattr(error, 'problem', error)}"
    merge.add("scan", found, is_whole=False)
    _save(merge)
    queries.end_with(failures)


def _save(merge: "Merge") -> bool:
    files = merge.save()
    lines = [*merge.lines, *(f"wrote {file}" for file in files)]
    display.say("\n".join(lines if files else [*lines, "The spec is unchanged."]))
    return bool(files)
