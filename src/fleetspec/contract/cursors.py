"""Positions in a list, as text that a caller gives back."""

import base64
from typing import TypeVar

import msgspec

_Position = TypeVar("_Position")


def encode(position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def decode(cursor: str, kind: type[_Position]) -> _Position:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(f"{cursor}=="), type=kind)
    except (ValueError, RecursionError):
        raise ValueError("the cursor is not one from this list; give it back unchanged") from None
