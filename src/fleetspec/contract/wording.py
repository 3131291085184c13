"""Text helpers that the operator's side and the hosts share."""

import re

# Control characters other than tab and newline, line separators, and direction overrides.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inert(text: str) -> str:
    """Replace the characters that could control a terminal. Lines and tabs are kept."""
    return _UNSAFE.sub(" ", text)


def one_line(text: str) -> str:
    """Replace line breaks and every invisible character, for a log line or a notification."""
    return "".join(character if character.isprintable() else " " for character in text)
