"""The result of one of `doctor`'s checks."""

from dataclasses import dataclass
from typing import Literal

# A problem stops an apply. A warning stops only some fleets, or some commands.
Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str  # Unless all is well, it ends with the remedy.
