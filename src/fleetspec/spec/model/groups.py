"""Consistency groups, with their stores and models."""

from typing import Annotated, Any, Literal, Self

from pydantic import GetPydanticSchema, PlainValidator, model_validator
from pydantic_core.core_schema import no_info_before_validator_function

from fleetspec.contract.groups import StoreType
from fleetspec.spec.model.base import REQUIRED, OneOrMany, Section, setting
from fleetspec.spec.model.quantities import (
    Flag,
    whole,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import Command, Name, Text, parse_url

LAYERS = ("memory", "vector_index", "prompts", "tools", "models")

# For each type of store: the keys it needs, and those it may have.
_STORE_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "postgres": ({"url"}, {"schema", "shared"}),
    "pgvector": ({"url"}, {"schema", "shared"}),
    "redis": ({"url"}, {"prefix", "shared"}),
    "chroma": ({"url"}, {"database", "shared"}),
    "git": ({"url"}, {"ref", "insecure"}),
    "mcp": ({"service"}, set()),
    "command": ({"capture", "restore", "fingerprint"}, {"erase", "shared"}),
    "vm": (set(), set()),
}


def _store_url(value: object) -> Secret | str:
    return value if isinstance(value, str) else Secret.model_validate(value)


StoreUrl = Annotated[Secret | str, PlainValidator(_store_url, json_schema_input_type=Secret | str)]


class Store(Section):
    """Where a layer of an agent's state lives. [Stores](stores.md) has the servers' requirements.

    **`git`.** Your machine fetches the `ref`, by default `HEAD`, and pins its commit until
    `lock --update`. A `url` with a password must be a secret. Submodules and links that leave the
    tree are refused, and Git LFS is not applied.

    **`mcp`.** The tools' names and schemas are pinned, but not their descriptions. The host lists
    them over streamable HTTP, and follows no redirect.

    **`command`.** The programs run as root on the host, without a shell and with only `PATH` and
    `LC_ALL`. Install them on every host, where they must reach the same data. `capture` writes the
    instance's contents to standard output while the VM is paused, and `restore` replaces them from
    standard input. `fingerprint` prints the same bytes for the same contents, and `erase` deletes
    them. Each takes `{instance}`, must accept an empty or new instance, and must be safe to repeat.
    Status 75 means "try again", and errors quote the end of standard error. A restore is first
    rehearsed under a scratch id.

    **`chroma`.** Use Chroma 1.5.9 or later. It has no passwords, so bind it to loopback behind a
    reverse proxy that asks for one on every path. The `url` is `https://USER:PASSWORD@HOST` or
    `https://:TOKEN@HOST`, with `sslmode` and `sslrootcert` as for PostgreSQL. A fleet of one host
    may instead name a bare server on that host, as `http://127.0.0.1:8000`.

    - Each instance has a database, by default `vectors_{instance}`. The database
      `fleetspec_stage_logins` holds the hashes of their passwords.
    - The guest calls `chromadb.HttpClient(url)` with `FLEETSPEC_VECTOR_INDEX_URL`, and gets the
      database in `_DATABASE` without naming it. Other clients may send the URL's password as a
      bearer token or in `X-Chroma-Token`.
    - That URL names a proxy on the host, which serves only the collections of that database,
      without forks, searches or functions. A restart of the scheduler fails the requests under way.
    - A restore or a fork ends the old password at once, and a restore gives collections new ids. So
      make a new client and get the collections again in every `after_restore`.
    - Create collections with the pinned metric as their `space`, or the next wake is held. Chroma's
      default is `l2`, and it calls `inner_product` `ip`.
    - The copy is made during the pause, and must end in 60 s. An open write gets a second to end,
      and otherwise makes the checkpoint `crash`.
    - A restore rebuilds indexes, so neighbours may rank differently. Chroma rounds the last digit
      of `cosine` vectors at each write, which comparisons ignore.
    - **Chroma keeps the index files of deleted collections**, with their vectors and ids. To finish
      an erasure and to free the space of restores and drills, stop it and delete each of its
      folders whose name is not an `id` in the table `segments` of `chroma.sqlite3`.
    - The proxy empties a collection before it deletes one. Do the same on the server itself, since
      Chroma otherwise gives its list-valued metadata to the next records of any instance.
    - Chroma limits no database's size or memory, so give tenants separate servers if that matters.

    **Other databases.**

    - PostgreSQL URLs may have `connect_timeout` and `sslrootcert=system`; keep-alive parameters are
      ignored. Redis's `ssl_cert_reqs` needs `sslmode=prefer`.
    - Aggregates, range types, extended statistics, text search objects and ambiguous names fail a
      capture.
    - A vector column's dimensions are its declared ones, or those of its first 1,000 vectors. Its
      metric is that of its indexes.
    - A shared schema's role is once granted `CREATE`, and reading and writing of the tables that
      exist then. Two layers may name one schema.
    - A Redis capture loads only on the same kind of server, of that version or later.
    - Without an `aclfile`, a restarted Redis forgets an instance's user until its next wake.
    """

    type: StoreType = setting(REQUIRED, "The kind of store.")
    url: StoreUrl | None = setting(None, "A secret for a database; plain text for `git`.")
    schema_name: Text | None = setting(
        None, "For `postgres` and `pgvector`. It needs `{instance}` or `shared`.", alias="schema"
    )
    prefix: Text | None = setting(None, "For `redis`. It needs `{instance}` or `shared`.")
    database: Text | None = setting(None, "For `chroma`. It needs `{instance}` or `shared`.")
    ref: Text | None = setting(None, "For `git`: the branch, tag or commit.")
    insecure: Flag = setting(
        False, "For `git`: allow a secret `url` to be http:// away from loopback."
    )
    service: Name | None = setting(None, "For `mcp`: a service of that kind.")
    capture: Command | None = setting(None, "For `command`: saves the store's data.")
    restore: Command | None = setting(None, "For `command`: restores the saved data.")
    fingerprint: Command | None = setting(None, "For `command`: prints a digest of the data.")
    erase: Command | None = setting(
        None, "For `command`: runs at an erasure and after a drill. Required unless `shared`."
    )
    shared: Flag = setting(
        False,
        "All instances use one schema, prefix, database or set of commands, which has no "
        "`{instance}`. Its data is never captured, restored or erased.",
    )

    @property
    def place(self) -> str | None:
        """Its `schema`, `prefix` or `database`, if it has one."""
        return self.schema_name or self.prefix or self.database

    @property
    def has_one_place(self) -> bool:
        """Whether every instance would read and write the same data."""
        words = self.capture or tuple(filter(None, [self.place]))
        return bool(words) and not any("{instance}" in word for word in words)

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        needed, optional = _STORE_KEYS[self.type]
        given = {name.removesuffix("_name") for name, value in self if value} - {"type"}
        if missing := sorted(needed - given):
            raise ValueError(f"a {self.type} store lacks `{missing[0]}`; add it")
        if extra := sorted(given - needed - optional):
            raise ValueError(f"a {self.type} store takes no `{extra[0]}`; remove it")
        commands = filter(None, (self.capture, self.restore, self.fingerprint, self.erase))
        if len({any("{instance}" in word for word in command) for command in commands}) > 1:
            raise ValueError("only some of its commands name {instance}; put it in all of them")
        if self.prefix and (" " in self.prefix or not self.prefix.isprintable()):
            raise ValueError("its `prefix` has a space or a control character; remove that")
        if isinstance(self.url, str):
            if self.type != "git":
                raise ValueError(
                    "a database's `url` is a secret; write {env: NAME} or {file: PATH}"
                )
            parse_url(self.url, ("https", "http", "ssh", "file"))
        return self


class Embedding(Section):
    """The model that made an index's vectors."""

    name: Text = setting(REQUIRED, "The model's name.")
    dimensions: Annotated[int, whole(1, 10**6)] = setting(REQUIRED, "The length of a vector.")
    metric: Literal["cosine", "l2", "inner_product"] = setting("cosine", "The distance metric.")


class Models(Section):
    """The models that an agent's state depends on."""

    chat: Text | None = setting(None, "The chat model.")
    embedding: Embedding | None = setting(None, "The embedding model.")


def _or_words(**meanings: object) -> GetPydanticSchema:
    def expand(value: object) -> object:
        if isinstance(value, dict | list):
            return value
        if value not in meanings:
            raise ValueError(f"is not a layer; describe it, or write {' or '.join(meanings)}")
        return meanings[str(value)]

    def schema(core: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [handler(core), {"enum": list(meanings)}]}

    return GetPydanticSchema(
        lambda source, handler: no_info_before_validator_function(expand, handler(source)), schema
    )


Layer = Annotated[OneOrMany[Store], _or_words(vm=[{"type": "vm"}], none=[])]
ModelsLayer = Annotated[Models, _or_words(vm={}, none={})]


class ConsistencyGroup(Section):
    """The state that is captured and restored together. All five layers are required."""

    consistency: Literal["application", "crash"] = setting(
        "application", "`application` quiesces the agent first."
    )
    memory: Layer = setting(REQUIRED, "The memory store.")
    vector_index: Layer = setting(REQUIRED, "The vector index.")
    prompts: Layer = setting(REQUIRED, "The prompts.")
    tools: Layer = setting(REQUIRED, "The tool registry.")
    models: ModelsLayer = setting(REQUIRED, "The model pins.")
