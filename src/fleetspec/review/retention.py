"""Describes what a change to `persist`, `snapshots` or `expire_after` deletes."""

from collections.abc import Iterator

from fleetspec.contract.host import Retention, SnapshotPolicy
from fleetspec.spec.model.quantities import format_duration

Persist = tuple[str, ...] | None  # None keeps all that the agent made


def deleted_files(persist: tuple[str, ...]) -> str:
    """Describe what a new image deletes from the disk of an agent that lists `persist` paths."""
    return f"all of its files outside {' '.join(persist)}" if persist else "all of its files"


def describe_persist(persist: Persist) -> str:
    return "all files" if persist is None else " ".join(persist) or "no files"


def narrowed_persist(old: Persist, new: Persist) -> Iterator[str]:
    if new is None:
        return
    if old is None:
        yield f"a new image will delete {deleted_files(new)}"
    for path in old or ():
        if not any(f"{path}/".startswith(f"{kept}/") for kept in new):
            yield f"a new image will delete its files in {path}"


def describe_snapshots(policy: SnapshotPolicy) -> str:
    parts = [f"every {format_duration(policy.every)}"] if policy.every else []
    parts += [f"keeping {_kept(policy.keep)}"] if policy.keep else []
    if drill := policy.drill:
        parts.append(f"drilling {drill.sample * 100:g}% every {format_duration(drill.every)}")
    return ("; ".join(parts) or "none") + (" (the default)" if policy.implicit else "")


def shortened_snapshots(old: SnapshotPolicy, new: SnapshotPolicy) -> Iterator[str]:
    if old.every and not new.every:
        yield "no more scheduled checkpoints"
    elif old.every and new.every and new.every > old.every:
        yield f"every {format_duration(old.every)} -> {format_duration(new.every)}"
    # Unlike a written policy, the default spares the checkpoints that were not taken under it.
    if new.keep and (not old.keep or (old.implicit and not new.implicit)):
        yield f"a new `keep` prunes unpinned checkpoints down to {_kept(new.keep)}"
    elif new.keep and old.keep:
        for key, spell in (("within", format_duration), ("daily", str), ("weekly", str)):
            before, after = getattr(old.keep, key), getattr(new.keep, key)
            if after < before:
                yield (
                    f"keep.{key} {spell(before)} -> {spell(after)} "
                    f"prunes unpinned checkpoints down to {_kept(new.keep)}"
                )


def expires_sooner(old: float | None, new: float | None) -> bool:
    """Whether `expire_after` is new or shorter."""
    return new is not None and (old is None or new < old)


def _kept(keep: Retention) -> str:
    parts = [f"the last {format_duration(keep.within)}"] if keep.within else []
    parts += [f"{keep.daily} daily"] if keep.daily else []
    parts += [f"{keep.weekly} weekly"] if keep.weekly else []
    return " and ".join(parts)
