"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from typing import Literal

Mark = Literal["point", "comma"]

_SPACERS = " '\u00a0\u2019\u202f"


def _spelling(decimal: str, grouping: str) -> tuple[re.Pattern[str], dict[int, str | None]]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}{_SPACERS}][0-9]{{3}})+"
    number = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    pattern = re.compile(rf"\+?(?:{number})(?:[eE][+-]?[0-9]{{1,2}})?")
    return pattern, str.maketrans({decimal: ".", **dict.fromkeys(grouping + _SPACERS)})


_SPELLINGS = {"point": _spelling(".", ","), "comma": _spelling(",", ".")}


def parse(text: str, mark: Mark) -> float | None:
    pattern, plain = _SPELLINGS[mark]
    return float(text.translate(plain)) if pattern.fullmatch(text) else None
