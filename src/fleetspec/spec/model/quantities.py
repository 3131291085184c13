"""Numbers, sizes and durations. Sizes become bytes, and durations seconds."""

import functools
import re
from fractions import Fraction
from typing import Annotated, Literal, NamedTuple

from pydantic import GetPydanticSchema

from fleetspec.contract.host import NO_PORT
from fleetspec.contract.pauses import DelayBudget
from fleetspec.spec.model.base import scalar
from fleetspec.spec.problems import shown

MIB = 2**20
MAX_SIZE = 2**60
MAX_DURATION = 100 * 365 * 86400
MIN_GUEST_SIZE = 64 * MIB

_NUMBER = r"(?:0|[1-9][0-9]{0,18})(?:\.[0-9]{1,9})?"
_SIZE = re.compile(rf"({_NUMBER})\s*([A-Za-z]*)")
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("ib", 1024), ("i", 1024), ("b", 1000))
}
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|[smhdw])\s*")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern}){{1,6}}")
_INTEGER = re.compile(r"0|[1-9][0-9]{0,18}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,5}")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Portion(NamedTuple):
    """An amount, or a fraction of some whole. The other one is zero."""

    amount: int = 0
    fraction: float = 0.0

    def of(self, whole: int) -> int:
        return self.amount or int(round(whole * self.fraction, 6))


@functools.lru_cache(maxsize=256)
def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{shown(text)} is not a size; write one such as 512MiB or 1.5GiB")
    number, unit = match[1], match[2].lower()
    if not unit and number != "0":
        raise ValueError(f"{shown(text)} has no unit; write {number}MiB or {number}GiB")
    if unit and unit + "ib" in _SIZE_UNITS:
        raise ValueError(f"{shown(text)} may be binary or decimal; write {number}{unit.upper()}iB")
    if unit and unit not in _SIZE_UNITS:
        raise ValueError(f"{shown(text)} has an unknown unit; use KiB, MiB, GiB or TiB")
    size = int(Fraction(number) * _SIZE_UNITS.get(unit, 1))
    if size > MAX_SIZE:
        raise ValueError(f"{shown(text)} is too large; check the unit")
    return size


def format_size(size: int) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.3f}".rstrip("0").rstrip(".") + unit
    return f"{size}B"


def parse_duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{shown(text)} has no unit; write {text}s, {text}m or {text}h")
    if not _DURATION.fullmatch(text):
        raise ValueError(f"{shown(text)} is not a duration; write one such as 30s, 1h30m or 7d")
    parts = _DURATION_PART.findall(text)
    seconds = round(sum(float(number) * _SECONDS[unit] for number, unit in parts), 3)
    if seconds > MAX_DURATION:
        raise ValueError(f"{shown(text)} is more than 100 years; check the unit")
    return seconds


def format_duration(seconds: float) -> str:
    for unit, scale, least in (("d", 86400, 4), ("h", 3600, 1), ("m", 60, 1)):
        if seconds >= least * scale and seconds % scale == 0:
            return f"{int(seconds // scale)}{unit}"
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"


def parse_integer(text: str, least: int, most: int) -> int:
    if re.fullmatch(r"0[0-9]+", text):
        raise ValueError(f"{shown(text)} may be read as octal; drop the leading zero")
    if not _INTEGER.fullmatch(text):
        raise ValueError(
            f"{shown(text)} is not a whole number in plain digits; write one from {least} to {most}"
        )
    if not least <= int(text) <= most:
        raise ValueError(f"{text} is out of range; write a number from {least} to {most}")
    return int(text)


def whole(least: int, most: int) -> GetPydanticSchema:
    parse = functools.partial(parse_integer, least=least, most=most)
    return scalar(parse, "integer", type="integer", minimum=least, maximum=most)


def _guest_size(text: str) -> int:
    size = parse_size(text)
    if size < MIN_GUEST_SIZE:
        raise ValueError(f"{shown(text)} is too small for a guest; give it at least 64MiB")
    if size % MIB:
        raise ValueError(
            f"{shown(text)} is not a whole number of MiB; "
            f"use MiB or GiB, such as {round(size / MIB)}MiB"
        )
    return size


def _interval(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("cannot be zero; write a duration such as 30s")
    return seconds


def _unresponsive_after(text: str) -> float | None:
    if text == "never":
        return None
    if (seconds := parse_duration(text)) < 30:
        raise ValueError(
            f"{shown(text)} could replace a guest that is only busy; write at least 30s, or never"
        )
    return seconds


def parse_percentage(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*%", text)
    if not match or float(match[1]) > 100:
        raise ValueError(f"{shown(text)} is not a percentage; write one from 0% to 100%")
    return float(Fraction(match[1]) / 100)


def parse_delay_budget(text: str) -> DelayBudget | None:
    if text == "none":
        return None
    if "%" in text:
        return DelayBudget(of_busy_time=parse_percentage(text))
    return DelayBudget(for_each_call=0.0 if text == "0" else parse_duration(text))


def _threshold(text: str) -> float | str:
    return text if text == "auto" else _interval(text)


def _sample(text: str) -> float:
    if not (fraction := parse_percentage(text)):
        raise ValueError("0% selects nothing; write a larger percentage")
    return fraction


def _reserve(text: str) -> Portion:
    return Portion(fraction=parse_percentage(text)) if "%" in text else Portion(parse_size(text))


def _batch(text: str) -> Portion:
    return (
        Portion(fraction=_sample(text)) if "%" in text else Portion(parse_integer(text, 1, 10**6))
    )


def _number(text: str) -> float:
    if not re.fullmatch(r"-?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?", text):
        raise ValueError(f"{shown(text)} is not a number; write one such as 50 or 0.02")
    return float(text)


def _price(text: str) -> float:
    if (number := _number(text)) < 0:
        raise ValueError("cannot be negative; write 0 or more")
    return number


def _flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError(f"{shown(text)} is neither true nor false; write one of them")
    return _FLAGS[text.lower()]


Size = Annotated[int, scalar(parse_size, "size")]
GuestSize = Annotated[int, scalar(_guest_size, "size")]
Duration = Annotated[float, scalar(parse_duration, "duration")]
Interval = Annotated[float, scalar(_interval, "duration")]
IntervalOrNever = Annotated[
    float | None,
    scalar(lambda text: None if text == "never" else _interval(text), "duration or never"),
]
Threshold = Annotated[float | Literal["auto"], scalar(_threshold, "duration or auto")]
ThresholdOrNever = Annotated[
    float | Literal["auto"] | None,
    scalar(lambda text: None if text == "never" else _threshold(text), "duration, auto or never"),
]
Delay = Annotated[DelayBudget | None, scalar(parse_delay_budget, "percentage, duration or none")]
UnresponsiveAfter = Annotated[float | None, scalar(_unresponsive_after, "duration or never")]
Sample = Annotated[float, scalar(_sample, "percentage")]
Reserve = Annotated[Portion, scalar(_reserve, "size or percentage")]
Batch = Annotated[Portion, scalar(_batch, "integer or percentage", type=["integer", "string"])]
Number = Annotated[float, scalar(_number, "number", type="number")]
Price = Annotated[float, scalar(_price, "number", type="number", minimum=0)]
Flag = Annotated[bool, scalar(_flag, "boolean", type="boolean")]
Count = Annotated[int, whole(0, 10**15)]
Port = Annotated[int, whole(1, 65535)]


def _port_or_none(text: str) -> int:
    return NO_PORT if text.strip().lower() == "none" else parse_integer(text, least=1, most=65535)


_PORT_OR_NONE = [{"type": "integer", "minimum": 1, "maximum": 65535}, {"const": "none"}]
PortOrNone = Annotated[
    int, scalar(_port_or_none, "integer or none", type=["integer", "string"], anyOf=_PORT_OR_NONE)
]
