"""Every operation that an order to a scheduler can name."""

from typing import Any

from fleetspec.contract import api, sandboxes

OPERATIONS: dict[str, api.Operation[Any, Any]] = {
    each.name: each
    for module in (api, sandboxes)
    for each in vars(module).values()
    if isinstance(each, api.Operation)
}
