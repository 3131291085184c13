"""How long a host keeps an agent's unused instances and its checkpoints."""

import msgspec

from fleetspec.contract.host import AgentConfig, SnapshotPolicy
from fleetspec.contract.record import Record

# In the storage directory. `apply` writes it before it switches to a release that shortens a
# lifetime, and removes it after the soak.
EARLIER_LIFETIMES_FILE = "earlier-lifetimes.json"


class Lifetime(Record, frozen=True, kw_only=True):
    """The settings of an agent under which a host deletes state. The default deletes none."""

    expire_after: float | None = None
    snapshots: SnapshotPolicy = SnapshotPolicy()

    @classmethod
    def of(cls, agent: AgentConfig) -> "Lifetime":
        expire_after = agent.per_user.expire_after if agent.per_user else None
        return cls(expire_after=expire_after, snapshots=agent.snapshots)


class EarlierLifetimes(Record, frozen=True, kw_only=True):
    """The lifetimes of earlier releases, which a host respects as well as those of its own."""

    format: int = 1
    agents: dict[str, tuple[Lifetime, ...]] = msgspec.field(default_factory=dict)  # TENANT/AGENT
    damaged: bool = False

    @classmethod
    def decode(cls, content: bytes) -> "EarlierLifetimes":
        """Read the file's content, which is empty when there is no file."""
        try:
            return msgspec.json.decode(content or b"{}", type=cls)
        except ValueError:
            return cls(damaged=True)

    def of(self, agent: AgentConfig) -> tuple[Lifetime, ...]:
        if self.damaged:
            return (Lifetime(),)
        names = (f"{agent.tenant}/{name}" for name in (agent.name, *agent.renamed_from))
        return tuple(lifetime for name in names for lifetime in self.agents.get(name, ()))
