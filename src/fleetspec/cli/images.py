"""The commands `build`, `promote` and `cache prune`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetspec.cli import completion, display, queries
from fleetspec.cli.options import HERE, FleetPath, Verbose, argument, flag, option
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(build)
    app.command()(promote)
    commands = typer.Typer(help="Manage this machine's cache of builds.", no_args_is_help=True)
    commands.command()(prune)
    app.add_typer(commands, name="cache")


def build(
    out: Annotated[Path, option("DIR", "A new or empty folder.")],
    fleet: FleetPath = HERE,
    locked: Annotated[bool, flag("--locked", "Refuse to run if fleet.lock would change.")] = False,
    _: Verbose = False,
) -> None:
    """Build all of a fleet's artifacts into a folder, for `apply --artifacts` on another machine.

    Run it on x86-64 Debian, such as in CI, for operators on macOS or Arm. Both machines need the
    same commit and the same version of fleetspec. It contacts no host, and reads only the secrets
    of builds, registries and git stores. It leaves out promoted images, which come from hosts.

    The folder gets `NAME.tar` for each artifact, `SHA256SUMS`, and a copy of fleet.lock. Like
    `lock`, this command first pins what the lock lacks. A machine without apt cannot pin Debian
    packages, so its operator commits that copy. Like `plan`, it notes packages that are behind.

    The digests reveal damage, not forgery. Hosts run what is in the folder as root, so take it only
    from a build that you trust.
    """
    from fleetspec.images import bundle, updates
    from fleetspec.images.supply import Supply
    from fleetspec.placement import lockfile
    from fleetspec.planning import hostplan
    from fleetspec.planning.intent import Intent

    bundle.require_empty(out)
    intent = Intent.of(queries.load(fleet), (), locked=locked)
    supply = Supply(intent.fleet, intent.lock.inputs)
    names = supply.without_promoted(hostplan.possible_artifacts(intent.desired.values()))
    tars = supply.get(names, lambda text: print(text, flush=True))
    intent.save_placement()
    bundle.write(out, tars, lockfile.lock_path(intent.fleet))
    if intent.found_lock:
        behind = updates.notices(intent.fleet, intent.found_lock.inputs)
        display.warn(*(f"note: {notice}" for notice in behind))
    size = display.size(sum(tar.stat().st_size for tar in tars.values()))
    print(f"wrote {counted(len(tars), 'artifact')} ({size}) to {out}")
    if intent.lock != intent.found_lock:
        print("fleet.lock has changed; commit the copy in that folder")


def promote(
    names: Annotated[
        list[str] | None,
        argument("[IMAGE]...", "By default, all that agents use.", completion.images),
    ] = None,
    fleet: FleetPath = HERE,
    _: Verbose = False,
) -> None:
    """Pin, in fleet.lock, the images that the fleet in `promote_from` runs.

    It asks that fleet's hosts. Each must run the build that its lock names, have passed the health
    check and the soak, and have no instance that is failing on it. The pin is the SHA-256 of the
    image's drive. A machine that lacks those bytes fetches them from a host of either fleet. Those
    hosts delete images that they no longer use, so apply before the other fleet moves on.
    Only the other fleet's `verify` checks the image for security updates.
    """
    from fleetspec import images
    from fleetspec.images import promoted
    from fleetspec.placement import lockfile
    from fleetspec.rollout import promotion
    from fleetspec.spec.problems import suggest

    loaded = queries.load(fleet)
    source, lock = promotion.source_of(loaded), lockfile.read_lock(loaded)
    for name in set(names or ()) - loaded.images.keys():
        raise UsageError(f"there is no image {name[:100]!r}; {suggest(name, loaded.images)}")
    proofs = promotion.prove(source, names or sorted(loaded.images_in_use), display.warn)
    before = lock.inputs if lock else {}
    new = {
        promoted.key(n): promoted.pin(proof.artifact, proof.digest) for n, proof in proofs.items()
    }
    pins = images.pins.resolve(loaded, {**before, **new})
    for name, proof in proofs.items():
        promotion.fetch(loaded, name, pins, [proof.host], display.warn)
        is_new = pins[promoted.key(name)] != before.get(promoted.key(name))
        origin = f"{'from' if is_new else 'is still that of'} {source.name}"
        print(f"{name}: sha256:{proof.digest} {origin}")
    wanted = lockfile.next_lock(loaded, lock, *images.artifact_names(loaded, pins), pins)
    if wanted != lock:
        lockfile.write_lock(loaded, wanted)
        print(f"wrote {lockfile.lock_path(loaded)}; review it with `fleetspec diff`, then apply")


def prune(
    max_size: Annotated[str, option("SIZE", "Keep at most this much.")] = "10GiB",
    older_than: Annotated[
        str | None, option("DURATION", "Also remove what has not been used for this long.")
    ] = None,
    dry_run: Annotated[bool, flag("--dry-run", "Remove nothing.")] = False,
) -> None:
    """Remove the builds and downloads that were used longest ago. They are made again if needed.

    It refuses while another command uses the cache, and spares labs' systems while a lab exists.
    A container engine's own layers are not counted; remove those with its own command.

    In the cache, `lab/` has lab hosts' systems and the fallback Firecracker, until fleetspec's
    recipe changes. `downloads/` has Firecracker releases, by checksum, and `updates/` has `plan`'s
    last update check, for six hours. `layers/` has Debian packages and dependencies, until
    `packages`, `suite`, `revision`, the locked versions or the dependency files change.
    `artifacts/` has the archives that `apply` pushes, until their layer, their `copy` files or
    fleetspec's code changes.
    """
    from fleetspec.images import cache, pruning
    from fleetspec.lab import state
    from fleetspec.spec.model.quantities import parse_duration, parse_size

    try:
        size, age = parse_size(max_size), parse_duration(older_than) if older_than else None
    except ValueError as error:
        raise UsageError(str(error)) from None
    spared = ["lab"] if any(state.LABS.glob("*")) else []
    removed, kept = pruning.prune(size, age, spared, dry=dry_run)
    freed, left = (sum(each.size for each in entries) for entries in (removed, kept))
    verb = "would remove" if dry_run else "removed"
    print(f"{verb} {counted(len(removed), 'item')} ({display.size(freed)})", end="; ")
    print(f"{display.size(left)} stay in {cache.root()}" + ", for a lab" * (left > size))
