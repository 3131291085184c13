"""Derives an instance's place, user name and URL in a store. It does no I/O."""

import hashlib
from collections.abc import Sequence
from urllib.parse import quote, urlencode

import msgspec

from fleetspec.contract import groups, layout, store_urls
from fleetspec.contract.groups import (
    CHROMA_DATABASE,
    CHROMA_DATABASE_RULE,
    DEFAULT_PLACES,
    LONGEST_SCHEMA,
    PLACE_KEYS,
)
from fleetspec.scheduler.stores.probe import Endpoint
from fleetspec.scheduler.stores.records import Access, Store, StoreError, VectorColumn

INSTANCE = "{instance}"
STAGING = groups.STAGING
AUTHORITIES = "authorities"  # the guest's directory of CA bundles, under /run/fleetspec

# `public` is on every instance's search path, so no agent may create anything in it.
_RESERVED_SCHEMAS = ("public", "information_schema", "$user")
# The port of each layer's first Chroma store, at the guest's gateway address.
_CHROMA_PORTS = {"vector_index": 8000, "memory": 9000, "prompts": 10000, "tools": 11000}


def is_shared(store: Store) -> bool:
    """A shared store gets credentials, and is never captured, rolled back or erased."""
    if store.type != "command":
        return INSTANCE not in (store.place or DEFAULT_PLACES[store.type])
    commands = filter(None, (store.capture, store.restore, store.fingerprint, store.erase))
    named = [any(INSTANCE in word for word in command) for command in commands]
    if any(named) and not all(named):
        # A drill would otherwise restore over the live data.
        message = f"only some of its commands name {INSTANCE}; put it in all"
        raise StoreError("invalid", store.name, message)
    return not any(named)


def expand_placeholders(store: Store, text: str) -> str:
    return text.replace("{tenant}", store.tenant).replace(INSTANCE, store.instance)


def place(store: Store) -> str:
    """Returns the store's validated schema name, key prefix or database name."""
    name = expand_placeholders(store, store.place or DEFAULT_PLACES[store.type])
    word = PLACE_KEYS[store.type]
    if store.type == "redis":
        malformed, rule = " " in name, "no spaces"
        reserved = name.startswith(STAGING) or STAGING.startswith(name)
    elif store.type == "chroma":
        malformed, rule = not CHROMA_DATABASE.fullmatch(name), CHROMA_DATABASE_RULE
        reserved = name.startswith(STAGING)
    else:
        malformed, rule = len(name.encode()) > LONGEST_SCHEMA, f"at most {LONGEST_SCHEMA} bytes"
        reserved = name.startswith((STAGING, "pg_")) or name in _RESERVED_SCHEMAS
    if malformed or not name.isprintable():
        problem = f"must be printable, with {rule}"
    elif reserved:
        problem = "overlaps reserved names"
    else:
        return name
    raise StoreError("invalid", store.name, f"the {word} {name!r} {problem}; change `{word}`")


def server(store: Store) -> store_urls.Server:
    try:
        return store_urls.server(store.type, store.url)
    except store_urls.BadUrl as error:
        raise StoreError("invalid", store.name, str(error)) from None


def tls(store: Store) -> store_urls.Tls:
    try:
        return store_urls.tls(store.type, store.url)
    except store_urls.BadUrl as error:
        raise StoreError("invalid", store.name, str(error)) from None


def endpoint(store: Store) -> Endpoint:
    return Endpoint(*server(store)[1:], *tls(store))


def proxied(store: Store, port: int) -> Store:
    """Returns the store as a drill's guest sees it, behind a proxy at the host's address."""
    scheme = "redis" if store.type == "redis" else server(store).scheme
    path = quote(server(store).database, safe="")
    url = f"{scheme}://{layout.HOST_ADDRESS}:{port}/{path}?sslmode=disable"
    return msgspec.structs.replace(store, url=url)


def chroma_port(store: Store) -> int:
    """Returns the port where a guest finds the store's proxy. It is the same on every host."""
    layer = store.name.rstrip("0123456789").removesuffix("_")
    return _CHROMA_PORTS[layer] + int(store.name[len(layer) + 1 :] or 1) - 1


def tag(*parts: str) -> str:
    """Returns a short hash of the parts, for names whose length and alphabet are limited."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def user(store: Store) -> str:
    """Returns the role or ACL user. Unshared schemas in one database have the same role."""
    scope = [server(store).database]
    if store.type in ("redis", "chroma") or is_shared(store):
        scope.append(place(store))
    return f"fleetspec_{store.instance[:32]}_{tag(store.instance, *scope)}"


def instance_of(store: Store, name: str) -> str | None:
    """Returns the instance that has this role or ACL user in such a store, if any could."""
    instance = name.removeprefix("fleetspec_").partition("_")[0]
    is_id = layout.could_be_instance_id(instance)
    has_name = is_id and user(msgspec.structs.replace(store, instance=instance)) == name
    return instance if has_name else None


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def access(store: Store, password: str, extension_schemas: Sequence[str] = ()) -> Access | None:
    """Returns what a guest needs to connect after `Stores.grant`, or None for a `command` store.

    The same arguments must give the same `url` in every release, because a change restarts agents.
    """
    if store.type == "command":
        return None
    scheme, host, port, database = server(store)
    address = f"[{host}]" if ":" in host else host
    login = f"{quote(user(store), safe='')}:{quote(password, safe='')}"
    if store.type == "chroma":
        url = f"http://{login}@{layout.HOST_ADDRESS}:{chroma_port(store)}"
        return Access(url=url, place=place(store))
    target = f"{login}@{address}:{port}/{quote(database, safe='')}"
    if store.type == "redis":
        return Access(url=f"{scheme}://{target}", place=place(store))
    path = ",".join([quoted(place(store)), "public", *map(quoted, extension_schemas)])
    path = path.replace("\\", "\\\\").replace(" ", "\\ ")
    parameters = {"options": f"-csearch_path={path}", "sslmode": tls(store).mode}
    if parameters["sslmode"] == "verify-full":
        parameters["sslrootcert"] = f"/run/fleetspec/{AUTHORITIES}/{store.name}.pem"
    query = urlencode(parameters, quote_via=quote)
    # SQLAlchemy passes each parameter to asyncpg as a keyword, and asyncpg has no keyword for
    # these. It does read them from the keyword `dsn`.
    dsn = quote(f"postgresql://?{query}", safe="")
    return Access(
        url=f"{scheme}://{target}?{query}",
        place=place(store),
        asyncpg_url=f"postgresql+asyncpg://{target}?dsn={dsn}",
        extension_schemas=tuple(extension_schemas),
    )


def misfits(columns: list[VectorColumn], dimensions: int, metric: str) -> list[str]:
    """Returns a message for each way in which a vector column contradicts the embedding pin."""
    found = []
    for column in columns:
        if others := [str(d) for d in column.dimensions if d != dimensions]:
            found.append(f"{column.name} has {' and '.join(others)} dimensions, not {dimensions}")
        if column.metrics and metric not in column.metrics:
            metrics = " and ".join(column.metrics)
            found.append(f"{column.name} is indexed by {metrics}, not {metric}")
    return found
