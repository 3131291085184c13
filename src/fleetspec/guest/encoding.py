"""Converts common Python values to JSON values, which risk rules and approvers can read."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence, Set
from typing import Any

_AS_TEXT = (
    *(uuid.UUID, decimal.Decimal, fractions.Fraction, datetime.tzinfo),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
)


def to_json(value: Any) -> Any:
    """Raise TypeError for any other type, because its `repr` may hide what the tool will do."""
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if isinstance(value, _AS_TEXT) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, (bytes, bytearray)):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        converted = {_key(key): to_json(item) for key, item in value.items()}
        if len(converted) < len(value):
            raise TypeError("two of its keys are equal in JSON")
        return converted
    if isinstance(value, Set):
        return sorted(map(to_json, value), key=json.dumps)
    if isinstance(value, Sequence):
        return [to_json(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: to_json(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # a pydantic model
        return to_json(value.model_dump(mode="json"))
    if type(value).__module__.partition(".")[0] in ("pydantic", "pydantic_core"):
        return str(value)  # a URL, or a secret in its masked form
    if hasattr(value, "tolist"):  # a NumPy array or number
        return to_json(value.tolist())
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


def _key(key: object) -> str:
    converted = to_json(key)
    return converted if isinstance(converted, str) else json.dumps(converted)
