"""The state and helpers that the steps of resolving a document share."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from fleetspec.spec.model.base import Section
from fleetspec.spec.model.document import Document
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.problems import MAX_SHOWN, suggest
from fleetspec.spec.secrets import Outputs, SecretRef
from fleetspec.spec.shape import Report
from fleetspec.spec.tree import KeyPath

T = TypeVar("T")
TENANT = "{tenant}"
INSTANCE = "{instance}"


@dataclass(frozen=True)
class Context:
    document: Document
    report: Report
    directory: Path
    locate_input: Callable[[Path], Path]
    outputs: Outputs = field(default_factory=dict)

    def local_path(self, written: str) -> Path:
        return Path(os.path.normpath(self.directory / os.path.expanduser(written)))

    def look_up(self, section: str, known: Mapping[str, T], name: str, at: KeyPath) -> T | None:
        """Follow a reference. A name whose definition is broken has been reported already."""
        if name not in known:
            self.expect(name, {*known, *self.report.source.names(section)}, section, at)
        return known.get(name)

    def expect(self, name: str, known: Collection[str], section: str, at: KeyPath) -> None:
        if name not in known:
            advice = f"define it under `{section}`"
            if len(self.report.problems) < MAX_SHOWN:  # suggesting is slow among many names
                advice = suggest(name, known, advice)
            self.report.add(at, f"`{name}` is not among the {section.replace('_', ' ')}; {advice}")

    def secret(self, secret: Secret, at: KeyPath, tenant: str = TENANT) -> SecretRef:
        words = secret.command or (secret.env or secret.file or "",)
        return SecretRef(
            "env" if secret.env else "file" if secret.file else "command",
            tuple(word.replace(TENANT, tenant) for word in words),
            self.directory,
            self.report.source.position(*at),
            within=(secret.directory or "").replace(TENANT, tenant),
            key=(secret.field or "").replace(TENANT, tenant),
            outputs=self.outputs,
        )

    def secret_text(self, secret: Secret, at: KeyPath, tenant: str = TENANT) -> SecretRef:
        return replace(self.secret(secret, at, tenant), is_text=True)

    def secret_url(self, secret: Secret, at: KeyPath, tenant: str, *, insecure: bool) -> SecretRef:
        return replace(self.secret(secret, at, tenant), is_text=True, needs_tls=not insecure)


def frozen(entries: Iterable[tuple[str, T]]) -> Mapping[str, T]:
    return MappingProxyType(dict(sorted(entries, key=lambda entry: entry[0])))


def written(*layers: Section) -> dict[str, Any]:
    """Return the keys that were written. Later layers override earlier ones."""
    return {name: getattr(layer, name) for layer in layers for name in layer.model_fields_set}
