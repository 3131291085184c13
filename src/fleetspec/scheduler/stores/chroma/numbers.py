"""Works around Chroma's rounding of the numbers that it is given."""

import math
import struct
from decimal import Decimal
from typing import Any

import msgspec

# One write moves a cosine collection's vector by about 2e-7 of its length.
_VECTOR_ERROR = 1e-5
_SHORTEST_VECTOR = 1e-18  # A shorter one's square underflows in 32 bits.
_FLOAT_ERROR = 2e-15
_SMALLEST, _LARGEST = 1e-290, 1e300  # Beyond these, a power of ten would overflow.


def packed(vector: list[float]) -> bytes:
    return struct.pack(f"<{len(vector)}f", *vector)


def unpacked(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def same_vector(one: bytes, other: bytes) -> bool:
    if one == other or len(one) != len(other):
        return one == other
    first, second = unpacked(one), unpacked(other)
    return math.dist(first, second) <= _VECTOR_ERROR * math.hypot(*first) + _SHORTEST_VECTOR


def same_value(one: Any, other: Any) -> bool:
    """Compares JSON values. Types count, and the last digit of a float does not."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same_value(one[k], other[k]) for k in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    if isinstance(one, float):
        return math.isclose(one, other, rel_tol=_FLOAT_ERROR)
    return bool(one == other)


def compensated(value: Any, readings: int) -> Any:
    """Returns what to send, so that metadata is `value` once Chroma has parsed it so many times.

    Its parser can move a float's last digit, and a filter would then no longer match that float.
    """
    if isinstance(value, dict):
        return {key: compensated(each, readings) for key, each in value.items()}
    if isinstance(value, list):
        return [compensated(each, readings) for each in value]
    if isinstance(value, float) and _SMALLEST < abs(value) < _LARGEST:
        for steps in (0, 1, -1, 2, -2, 3, -3):
            sent = read = value + steps * math.ulp(value)
            for _ in range(readings):
                read = _parsed(read)
            if read == value:
                return sent
    return value


def _parsed(value: float) -> float:
    """Chroma makes a float of the digits and then scales it, which rounds twice."""
    text = Decimal(msgspec.json.encode(value).decode())
    exponent = int(text.as_tuple().exponent)
    digits, scale = float(text.scaleb(-exponent)), float(10 ** abs(exponent))
    return digits * scale if exponent >= 0 else digits / scale
