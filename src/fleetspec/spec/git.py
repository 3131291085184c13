"""The repositories of `git` stores, and the names under which their commits travel."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fleetspec.contract.host import fingerprint
from fleetspec.spec.context import TENANT, Context, frozen
from fleetspec.spec.groups import named_stores
from fleetspec.spec.model.policies import ConsistencyGroup, Store
from fleetspec.spec.secrets import SecretRef
from fleetspec.spec.tree import KeyPath

COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"
_ARTIFACT = "prompts-"


@dataclass(frozen=True)
class Repository:
    url: str | SecretRef
    ref: str
    groups: tuple[str, ...]  # the consistency groups that use it

    def __str__(self) -> str:
        return f"{self.url}:{self.ref}"


def git_key(store: Store, tenant: str) -> str:
    """The key of a tenant's `git` store: in `Fleet.repositories`, the lock and `images`."""
    url = store.url if isinstance(store.url, str) else store.url and dict(store.url)
    written = repr((url, store.ref or "HEAD"))
    return f"git/{fingerprint(written.replace(TENANT, tenant))}"


def artifact_name(key: str, commit: str) -> str:
    """Without a commit it is a stand-in for offline commands, which nothing is built under."""
    return _ARTIFACT + (commit or f"unpinned-{key.removeprefix('git/')}")


def commit_of(artifact: str) -> str:
    """Empty for a stand-in."""
    commit = artifact.removeprefix(_ARTIFACT)
    return commit if re.fullmatch(COMMIT, commit) else ""


def resolve_repositories(
    context: Context, users: Iterable[tuple[str, ConsistencyGroup | None]]
) -> Mapping[str, Repository]:
    """`users` gives each agent's tenant and group."""
    names = {id(group): name for name, group in context.document.consistency_groups.items()}
    found: dict[str, Repository] = {}
    for tenant, name in sorted({(tenant, names[id(group)]) for tenant, group in users if group}):
        for at, store in _stores(name, context.document.consistency_groups[name]):
            assert store.url
            key = git_key(store, tenant)
            found[key] = Repository(
                store.url.replace(TENANT, tenant)
                if isinstance(store.url, str)
                else context.secret(
                    store.url, (*at, "url"), tenant, needs_tls=not store.insecure, is_text=True
                ),
                (store.ref or "HEAD").replace(TENANT, tenant),
                tuple(sorted({name, *(found[key].groups if key in found else ())})),
            )
    return frozen(found.items())


def _stores(name: str, group: ConsistencyGroup) -> Iterator[tuple[KeyPath, Store]]:
    for _, within, store in named_stores(group):
        if store.type == "git":
            yield ("consistency_groups", name, *within), store
