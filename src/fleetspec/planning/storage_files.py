"""The files that must be in a host's storage directory before its scheduler loads a release."""

from collections.abc import Iterator

import msgspec

from fleetspec.contract.layout import STORAGE_ID_FILE
from fleetspec.contract.lifetimes import EARLIER_LIFETIMES_FILE, EarlierLifetimes
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.planning.observed import HANDOVERS_FILE, IN_BACKUP, Handovers


def wanted(target: HostSurvey) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name and content, in the order in which they must be written."""
    plan, storage = target.plan, target.observed.storage
    if plan.recovers and not storage.unrecovered:
        # The scheduler serves no unit that it has handed over, so none can start blank.
        handovers = Handovers(owners=dict.fromkeys(plan.recovers, IN_BACKUP))
        yield HANDOVERS_FILE, msgspec.json.encode(handovers)
    if plan.marks_storage:
        yield STORAGE_ID_FILE, f"{target.storage_id}\n".encode()
    if plan.earlier_lifetimes:
        # The other entries stay, because the release that the host may revert to needs them.
        agents = storage.earlier_lifetimes.agents | plan.earlier_lifetimes
        yield EARLIER_LIFETIMES_FILE, msgspec.json.encode(EarlierLifetimes(agents=agents))
