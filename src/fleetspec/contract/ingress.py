"""The messages between the scheduler and a worker of the ingress, which runs the same release.

A worker begins with a Claim for each lease that an earlier scheduler granted, and then a Hello.
It numbers its leases and questions, and the scheduler's messages repeat that number.
"""

from typing import Literal

import msgspec

from fleetspec.contract.access import Access
from fleetspec.contract.api import Order
from fleetspec.contract.control import RefusalCode
from fleetspec.contract.record import Record
from fleetspec.contract.transit import PeerQuestion
from fleetspec.contract.workspace import Purpose

PEER_HEADER = "Fleetspec-Peer"

ListenerKind = Literal["applications", "peers"]


class Address(Record, frozen=True, kw_only=True):
    """An instance, by its agent and key, or else by its id."""

    tenant: str
    agent: str = ""
    key: str = ""
    id: str = ""


class Message(Record, frozen=True, kw_only=True, tag=True):
    number: int = 0


class Hello(Message, frozen=True, kw_only=True):
    runtime: str
    workers: int


class Acquire(Message, frozen=True, kw_only=True):
    """Wake an instance, and keep it awake until the Release."""

    address: Address
    actor: str
    agents: tuple[str, ...] = ()  # those that an address by id may reach; empty: all
    reaches_forks: bool = False
    owner: str | None = None  # Another host has it, so only a request slot is wanted.
    sending: bool = False  # The caller may send more, which a sleeping agent would miss.
    purpose: Purpose | None = None  # It leads to the workspace, and not to the agent.
    only_locates: bool = False  # It wakes nothing, and has no socket.
    traceparent: str = ""  # the caller's

    @property
    def is_passive(self) -> bool:
        return self.purpose is not None and self.purpose.is_passive


class Claim(Message, frozen=True, kw_only=True):
    """It comes with the lease's socket, which proves the lease."""

    instance: str
    sending: bool


class Sent(Message, frozen=True, kw_only=True):
    """The caller has sent all of its request."""


class Replied(Message, frozen=True, kw_only=True):
    status: int | None  # None: the agent gave no reply
    agent_seconds: float = 0.0
    total_seconds: float = 0.0  # with any wake


class Release(Message, frozen=True, kw_only=True):
    """It also withdraws an Acquire, whose wake goes on."""


class Rejected(Message, frozen=True, kw_only=True):
    """A request got an error, for the journal and the metrics."""

    error: str
    status: int
    detail: str
    peer: str
    tenant: str = ""
    actor: str = ""
    address: Address | None = None


class Load(Message, frozen=True, kw_only=True):
    connections: int


class Applied(Message, frozen=True, kw_only=True):
    """The worker follows the Settings of this number."""


class AskOperation(Message, frozen=True, kw_only=True):
    actor: str
    order: Order


class AskControl(Message, frozen=True, kw_only=True):
    actor: str
    call: str
    request: bytes


class AskApproval(Message, frozen=True, kw_only=True):
    token: bytes  # empty: the statement is signed
    statement: bytes


class AskPeer(Message, frozen=True, kw_only=True):
    question: PeerQuestion


class Identity(Record, frozen=True, kw_only=True):
    """What the hosts of a realm prove themselves to each other with."""

    name: str
    token: str
    certificate: bytes
    key: bytes


class Realm(Record, frozen=True, kw_only=True):
    identities: tuple[Identity, ...]  # newest first
    hosts: tuple[str, ...]  # the others


class Settings(Message, frozen=True, kw_only=True):
    """It comes with a socket for each of `listeners`."""

    host: str
    listeners: tuple[ListenerKind, ...]
    keep_alive: float
    tls: tuple[bytes, bytes] | None  # the certificate chain and its key, in PEM
    tokens: dict[bytes, Access]  # by digest
    approver_tokens: frozenset[bytes]  # digests
    per_user: frozenset[tuple[str, str]]
    public_tenants: tuple[str, ...] = ()  # those with `public_ports`
    traces: bool = False  # Each request needs a lease of its own, which makes its span.
    peer_port: int = 0
    peer_addresses: dict[str, str] = msgspec.field(default_factory=dict)
    realms: dict[str, Realm] = msgspec.field(default_factory=dict)


class Granted(Message, frozen=True, kw_only=True):
    """It comes with a new socket in the VM's namespace, unless another host is the `owner`."""

    owner: str | None = None
    instance: str = ""
    port: int = 0
    patience: float = 0.0  # how much longer than usual the agent may be silent
    notice: str | None = None
    traceparent: str = ""  # for the agent, if the request is traced


class Cut(Message, frozen=True, kw_only=True):
    """No reply can come under the lease, because its VM has ended."""


class Deadline(Message, frozen=True, kw_only=True):
    """When the host lease runs out, by the monotonic clock. No request may outlast it."""

    until: float | None


class Closing(Message, frozen=True, kw_only=True):
    """The scheduler is stopping, so new questions wait for the next one."""


class Answered(Message, frozen=True, kw_only=True):
    body: bytes
    status: int = 200


class Refused(Message, frozen=True, kw_only=True):
    code: RefusalCode
    message: str
    owner: str | None = None
    public: str = ""  # what an application is told, in place of the usual words


Question = AskOperation | AskControl | AskApproval | AskPeer
ToScheduler = (
    Hello | Acquire | Claim | Sent | Replied | Release | Rejected | Load | Applied | Question
)
ToWorker = Settings | Granted | Cut | Deadline | Closing | Answered | Refused
