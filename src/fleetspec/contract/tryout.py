"""The health check's trial start of a changed agent, in a scratch instance without network."""

from typing import Literal

from fleetspec.contract.record import Record


class Tryout(Record, frozen=True, kw_only=True):
    tenant: str
    agent: str
    canary: bool = False
    staged: str | None = None  # the name of a release that the host does not serve yet


class TriedOut(Record, frozen=True, kw_only=True):
    # "unproven" means that the instance was not coherent, and that the agent may not be at fault.
    verdict: Literal["coherent", "failed", "unproven"]
    cause: str = ""
    output: str = ""  # the end of the agent's log, which only the operator's terminal may get
