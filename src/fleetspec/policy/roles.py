"""The least role that each control call needs over the ingress. Any other call needs root."""

from typing import Any

from fleetspec.contract import control
from fleetspec.contract.access import Role

_CALLS: dict[Role, tuple[control.Call[Any, Any], ...]] = {
    "viewer": (
        *(control.HEALTH, control.STATUS, control.AUDIT, control.ACTIONS, control.LOGS),
        *(control.INSTANCES, control.INSTANCE, control.SNAPSHOTS, control.SHOW),
        *(control.SEARCH, control.SPENDING),
    ),
    "operator": (
        *(control.SLEEP, control.WAKE, control.FORK, control.QUARANTINE, control.CHECKPOINT),
        *(control.RESTORE, control.CUT, control.ABANDON, control.PIN, control.VERIFY),
        *(control.DRILL, control.PLAN_REPLAY),
    ),
    "admin": (control.EXEC, control.DIFF, control.ACCEPT, control.ERASURE, control.ERASE_COPIES),
}
CALLS = {call.name: call for calls in _CALLS.values() for call in calls}
_LEAST = {call.name: role for role, calls in _CALLS.items() for call in calls}


def least_role(call: str, request: object) -> Role:
    """Any operator may stop a suspect instance, but only an admin lets it run again."""
    return "admin" if isinstance(request, control.Quarantine) and request.release else _LEAST[call]
