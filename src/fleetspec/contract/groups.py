"""The configuration of a consistency group, and its record in a checkpoint."""

import re
from typing import Literal

import msgspec

from fleetspec.contract.record import Record

# This variable lists the layers that set variables, so adding such a layer restarts the agent.
LAYERS_VARIABLE = "FLEETSPEC_LAYERS"
# In the artifact of a `git` store.
PROMPTS_ARCHIVE = "prompts.tar.gz"

StoreType = Literal["postgres", "pgvector", "redis", "chroma", "git", "mcp", "command", "vm"]
DEFAULT_PLACES = {
    "postgres": "memory_{instance}",
    "pgvector": "vectors_{instance}",
    "redis": "fleetspec:{instance}:",
    "chroma": "vectors_{instance}",
}
# The spec's key for a store's place.
PLACE_KEYS = {"postgres": "schema", "pgvector": "schema", "redis": "prefix", "chroma": "database"}
DATABASES = tuple(DEFAULT_PLACES)
STAGING = "fleetspec_stage_"  # the prefix of every schema, key and collection that a restore stages
LONGEST_SCHEMA = 63  # bytes
CHROMA_DATABASE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{1,126}[A-Za-z0-9]")
CHROMA_DATABASE_RULE = "3 to 128 letters, digits, `_` or `-`, with a letter or a digit at each end"


def secret_path(tenant: str, agent: str, name: str) -> str:
    """Return the secret's path in a release. It is apart from the secrets that the guest gets."""
    return f"secrets/tenants/{tenant}/groups/{agent}/{name}"


class Embedding(Record, frozen=True, kw_only=True):
    name: str
    dimensions: int
    metric: str

    def __str__(self) -> str:
        return f"{self.name} ({self.dimensions} dimensions, {self.metric})"


class Prompts(Record, frozen=True, kw_only=True):
    commit: str
    artifact: str


class StoreConfig(Record, frozen=True, kw_only=True, omit_defaults=True):
    name: str  # its layer's, then `memory_2` and so on
    type: StoreType
    place: str = ""  # the `schema`, `prefix` or `database`
    prompts: Prompts | None = None
    url: str = ""  # of an MCP server. A database's is a secret.
    bearer: bool = False
    headers: tuple[str, ...] = ()  # names only
    plain_headers: tuple[tuple[str, str], ...] = ()
    capture: tuple[str, ...] = ()
    restore: tuple[str, ...] = ()
    fingerprint: tuple[str, ...] = ()
    erase: tuple[str, ...] = ()

    @property
    def secrets(self) -> tuple[str, ...]:
        """The names of its files among the group's secrets."""
        keys = ["url"] * (self.type in DATABASES) + ["bearer"] * self.bearer
        keys += (f"header-{number}" for number in range(len(self.headers)))
        return tuple(f"{self.name}.{key}" for key in keys)


class GroupConfig(Record, frozen=True, kw_only=True):
    consistency: Literal["application", "crash"]
    stores: tuple[StoreConfig, ...] = ()
    chat: str | None = None
    embedding: Embedding | None = None


class Pins(Record, frozen=True, kw_only=True):
    """The models, prompts and tools that an instance's state depends on. Mappings are by store."""

    chat: str | None = None
    embedding: Embedding | None = None
    prompts: dict[str, Prompts] = msgspec.field(default_factory=dict)
    tools: dict[str, dict[str, str]] = msgspec.field(default_factory=dict)  # each tool's digest
    places: dict[str, str] = msgspec.field(default_factory=dict)  # each store's namespace

    @property
    def artifacts(self) -> tuple[str, ...]:
        return tuple(prompts.artifact for prompts in self.prompts.values())


class StoreVersion(Record, frozen=True, kw_only=True):
    type: StoreType
    version: str  # for display
    fingerprint: str | None = None  # of its contents, if the checkpoint holds them
    # The old namespace, if the spec had moved the store and the instance had not followed.
    stray: str | None = None


class Layers(Record, frozen=True, kw_only=True):
    """A checkpoint's part outside the VM."""

    format: int = 1
    stores: dict[str, StoreVersion]
    pins: Pins
    epoch: int  # of the credentials in the VM's memory

    @property
    def captured(self) -> dict[str, StoreVersion]:
        return {name: store for name, store in self.stores.items() if store.fingerprint is not None}
