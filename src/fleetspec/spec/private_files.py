"""The files that no image may take from a folder: secrets, and the fleet's own files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel

from fleetspec.spec.context import TENANT, Context
from fleetspec.spec.files import IGNORE_FILE, LOCK_FILE, TENANTS_DIR, find_files
from fleetspec.spec.model.hosts import Ssh
from fleetspec.spec.model.secret import Secret


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def secret_files(context: Context) -> set[Path]:
    """Return every tenant's secret files, and those of definitions that nothing uses yet."""
    tenants = list(context.document.tenants)
    written = {
        file.replace(TENANT, tenant)
        for file in set(_named(context.document))
        for tenant in (tenants if TENANT in file else [""])
    }
    return {real(context.directory / os.path.expanduser(file)) for file in written}


def own_files(context: Context) -> set[Path]:
    directory, bases = context.directory, context.report.source.bases
    tenants = (f for f in find_files(directory) if f.is_relative_to(directory / TENANTS_DIR))
    ignore_files = (base / IGNORE_FILE for base in {directory, *bases.values()})
    return set(map(real, (*map(Path, bases), *tenants, directory / LOCK_FILE, *ignore_files)))


def within(files: Iterable[Path], written: Path, located: Path) -> set[Path]:
    """Return the files inside a copied folder, which an old revision has at `located`."""
    written, located = real(written), real(located)
    return {
        located / file.relative_to(folder)
        for file in files
        for folder in {written, located}
        if file != folder and file.is_relative_to(folder)
    }


def _named(value: object) -> Iterator[str]:
    if isinstance(value, Secret):
        if value.file:
            yield value.file
    elif isinstance(value, Ssh):
        if value.key:
            yield value.key
    elif isinstance(value, BaseModel):
        yield from _named([getattr(value, key) for key in value.model_fields_set])
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            if not isinstance(each, str):
                yield from _named(each)
