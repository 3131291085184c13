"""Resolves the stores of an agent's consistency group, and checks that their keys agree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product

from fleetspec.contract.groups import (
    CHROMA_DATABASE,
    CHROMA_DATABASE_RULE,
    DATABASES,
    DEFAULT_PLACES,
    LONGEST_SCHEMA,
    STAGING,
)
from fleetspec.contract.layout import INSTANCE_ID_LENGTH
from fleetspec.spec import services
from fleetspec.spec.context import INSTANCE, TENANT, Context, frozen
from fleetspec.spec.model.groups import LAYERS, Store
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.services import Service
from fleetspec.spec.secrets import SecretRef
from fleetspec.spec.tree import KeyPath


@dataclass(frozen=True)
class GroupStore:
    name: str  # its layer's, then `memory_2` and so on
    given: Store
    service: Service | None
    secrets: Mapping[str, SecretRef]  # by the names that contract.groups.StoreConfig gives


def named_stores(context: Context, *groups: str) -> Iterator[tuple[str, KeyPath, Store]]:
    """Yield each store of the groups, with its name and its path in the spec."""
    for group, layer in product(groups, LAYERS):
        stores = getattr(context.document.consistency_groups[group], layer)
        for index, store in enumerate(stores if isinstance(stores, tuple) else ()):
            name = f"{layer}_{index + 1}" if index else layer
            yield name, ("consistency_groups", group, layer, index), store


def resolve_stores(context: Context, tenant: str, group: str | None) -> tuple[GroupStore, ...]:
    if group is None or group not in context.document.consistency_groups:
        return ()
    resolved = []
    for name, at, store in named_stores(context, group):
        service = None
        written: dict[str, tuple[Secret, KeyPath]] = {}
        if store.type in DATABASES and isinstance(store.url, Secret):
            written["url"] = (store.url, (*at, "url"))
            _check_name(context, tenant, store, at)
        elif store.service and (found := _service(context, tenant, store.service, at)):
            service, defined = found
            written = services.credentials(service, defined)
        secrets = ((f"{name}.{key}", context.secret_text(*written[key], tenant)) for key in written)
        resolved.append(GroupStore(name, store, service, frozen(secrets)))
    return tuple(resolved)


def check_prefixes(context: Context) -> None:
    """A restore replaces all keys under a prefix, so no other store may use that prefix."""
    stores = named_stores(context, *context.document.consistency_groups)
    prefixed = [(name, at, store) for name, at, store in stores if store.type == "redis"]
    for (name, (_, group, *_), one), (_, at, other) in combinations(prefixed, 2):
        first, second = _namespace(one), _namespace(other)
        own = INSTANCE in first or INSTANCE in second
        nested = first.startswith(second) or second.startswith(first)
        if own and one.url == other.url and (group == at[1] if first == second else nested):
            message = f"its prefix overlaps that of `{group}.{name}`; give it another `prefix`"
            context.report.add(at, message)


def _namespace(store: Store) -> str:
    return store.place or DEFAULT_PLACES[store.type]


def _check_name(context: Context, tenant: str, store: Store, at: KeyPath) -> None:
    filled = _namespace(store).replace(TENANT, tenant).replace(INSTANCE, "x" * INSTANCE_ID_LENGTH)
    if store.type == "chroma":
        if not CHROMA_DATABASE.fullmatch(filled):
            message = f"for {tenant}, Chroma would refuse this name; use {CHROMA_DATABASE_RULE}"
            context.report.add((*at, "database"), message)
        elif filled.startswith(STAGING):
            message = f"names that start with {STAGING} are reserved; choose another"
            context.report.add((*at, "database"), message)
    elif store.type != "redis" and len(filled.encode()) > LONGEST_SCHEMA:
        message = f"for {tenant}, the schema's name is over {LONGEST_SCHEMA} bytes; shorten it"
        context.report.add((*at, "schema"), message)


def _service(
    context: Context, tenant: str, name: str, at: KeyPath
) -> tuple[Service, KeyPath] | None:
    names = context.report.source.names
    known = names("services") | names("tenants", tenant, "services")
    context.expect(name, known, "services", (*at, "service"))
    found = services.find(context, tenant, name)
    if found and found[0].kind != "mcp":
        context.report.add(found[1], f"a group reads the tools of `{name}`; give it `kind: mcp`")
    elif found and found[0].oauth:
        context.report.add(
            (*at, "service"),
            f"a group cannot use `oauth` to read the tools of `{name}`; "
            "name a service with `bearer` or `headers`, or remove this store",
        )
    return found
