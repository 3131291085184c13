"""The base class of every record that is stored or sent."""

import msgspec


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """New fields need defaults, so that old files still open."""
