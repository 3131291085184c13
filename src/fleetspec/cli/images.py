"""The commands `promote` and `cache prune`."""

from typing import Annotated

import typer

from fleetspec.cli import completion, display, queries
from fleetspec.cli.options import HERE, FleetPath, Verbose, argument, flag, option
from fleetspec.contract.wording import counted
from fleetspec.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(promote)
    commands = typer.Typer(help="Manage this machine's cache of builds.", no_args_is_help=True)
    commands.command()(prune)
    app.add_typer(commands, name="cache")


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
