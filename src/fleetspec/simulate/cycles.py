"""How long a sleep and a wake take."""

from typing import NamedTuple

# Speeds in bytes a second. The estimate assumes that all memory changed and no ready file is kept.
_SEAL_SPEED = 350 * 2**20
_UNSEAL_SPEED = 890 * 2**20
# However small the snapshot is, a VM must be stopped or started, and its hooks must run.
_LEAST_SECONDS = 1.0


class Cycle(NamedTuple):
    """The seconds that one sleep and one wake take together, and the wake's part of them."""

    cost: float
    wake: float


def estimated(snapshot_bytes: float) -> Cycle:
    sleep, wake = (max(_LEAST_SECONDS, snapshot_bytes / s) for s in (_SEAL_SPEED, _UNSEAL_SPEED))
    return Cycle(round(sleep + wake, 1), round(wake, 1))
