"""How each side of an agent has done since its image or its start last changed."""

from typing import Literal

from fleetspec.contract.record import Record

Side = Literal["stable", "canary"]
# The upper bounds of the latency buckets, from 1 ms to 17 minutes. One more bucket has the rest.
LATENCY_BOUNDS = tuple(0.001 * 2 ** (step / 2) for step in range(41))


class SideReport(Record, frozen=True, kw_only=True):
    """One host's figures. They begin again when its scheduler restarts."""

    agent: str  # TENANT/AGENT
    side: Side
    requests: int = 0
    errors: int = 0  # replies of 500 or more, and requests that the agent did not answer
    crashes: int = 0
    latency: tuple[int, ...] = ()  # replies in each bucket, by the time to their headers
    instances: int = 0  # those that have started or woken on it
    failed_instances: int = 0  # those of them that did not come up, or are crash-looping
    cause: str = ""  # of the last such failure
    restarting: int = 0  # awake instances that are yet to restart for it
    earlier_error_share: float = 0.0  # of the agent's requests before the change
