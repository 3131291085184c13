"""Keys that hosts do not carry out, as plain data, so that a render and a diff still show them."""

from collections.abc import Mapping
from typing import Any

from fleetspec.spec import Fleet
from fleetspec.spec.context import TENANT
from fleetspec.spec.model.base import Section

FILE_NAME = "pending.json"


def of_fleet(fleet: Fleet) -> dict[str, Any]:
    return {"prices": plain(fleet.prices)} if fleet.prices else {}


def plain(value: object, tenant: str = TENANT) -> Any:
    """JSON's types alone, with the tenant's name filled in."""
    if isinstance(value, Section):
        value = {
            field.alias or name: getattr(value, name)
            for name, field in type(value).model_fields.items()
        }
    if isinstance(value, Mapping):
        return {key: plain(item, tenant) for key, item in value.items() if item is not None}
    if isinstance(value, tuple):
        return [plain(item, tenant) for item in value]
    return value.replace(TENANT, tenant) if isinstance(value, str) else value
