"""Whether a new call is an earlier action over again, as when its agent has forgotten that."""

from fleetspec.contract.actions import Action, State
from fleetspec.scheduler.lifecycle.host import Host
from fleetspec.scheduler.state.rows import InstanceRow

_CAME_TO_NOTHING: tuple[State, ...] = ("failed", "rejected", "expired", "withdrawn")


def family(host: Host, row: InstanceRow) -> str:
    """A fork remembers what its parent was about to do."""
    while row.forked_from and (parent := host.database.instance(row.forked_from)):
        row = parent
    return row.forked_from or row.id


def alike(host: Host, action: Action) -> list[Action]:
    """Those that happened, or yet may. Newest first."""
    found = host.ledger.alike(action.family, action.fingerprint)
    return [earlier for earlier in found if earlier.state not in _CAME_TO_NOTHING]


def forgotten(host: Host, action: Action, earlier: list[Action]) -> Action | None:
    """One that was sent in undone time, and that no later call has been answered from."""
    own = [each for each in earlier if each.instance_id == action.instance_id]
    undone = [each for each in own if host.ledger.is_undone(each, each.created)]
    recalled = {each.repeats for each in own if each.sent is None and each not in undone}
    return next((each for each in reversed(undone) if each.sent and each.id not in recalled), None)
