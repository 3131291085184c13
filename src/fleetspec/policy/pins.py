"""Which differences between an instance's pins and today's stop it, and which it follows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from fleetspec.contract.groups import GroupConfig, Pins
from fleetspec.contract.host import fingerprint

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Difference:
    layer: str
    text: str
    holds: bool  # its state would be wrong under the new value

    def __str__(self) -> str:
        return f"{self.layer}: {self.text}"


def declared(group: GroupConfig) -> Pins:
    """Those that the spec alone decides."""
    prompts = {store.name: store.prompts for store in group.stores if store.prompts}
    return Pins(chat=group.chat, embedding=group.embedding, prompts=prompts)


def differences(had: Pins, today: Pins) -> list[Difference]:
    """A pin that only one side has contradicts nothing."""
    return list(_differences(had, today))


def keeping(had: Pins, today: Pins) -> Pins:
    """Today's pins, but with the prompts and the chat model that a restore brought back."""
    prompts = {name: had.prompts.get(name, now) for name, now in today.prompts.items()}
    return msgspec.structs.replace(today, chat=had.chat or today.chat, prompts=prompts)


def edition(pins: Pins) -> str:
    """Of all that `keeping` keeps. Once the spec's has changed again, it is followed again."""
    return fingerprint((pins.chat, {name: p.commit for name, p in pins.prompts.items()}))


def _differences(had: Pins, today: Pins) -> Iterator[Difference]:
    if had.embedding and today.embedding and had.embedding != today.embedding:
        yield Difference("models", f"embedding {had.embedding} -> {today.embedding}", True)
    if had.chat and today.chat and had.chat != today.chat:
        yield Difference("models", f"chat {had.chat} -> {today.chat}", False)
    for name, then in had.prompts.items():
        if (now := today.prompts.get(name, then)).commit != then.commit:
            yield Difference(name, f"commit {then.commit[:12]} -> {now.commit[:12]}", False)
    for name, tools in had.tools.items():
        if changed := _tool_changes(tools, today.tools.get(name, tools)):
            yield Difference(name, changed, True)
    for name, place in had.places.items():
        if today.places.get(name, place) != place:
            yield Difference(name, f"{place} -> {today.places[name]}", True)


def _tool_changes(then: Mapping[str, str], now: Mapping[str, str]) -> str:
    kinds = {
        "changed": [name for name in then if now.get(name, then[name]) != then[name]],
        "removed": [name for name in then if name not in now],
        "added": [name for name in now if name not in then],
    }
    return ", ".join(f"{kind} {_some(names)}" for kind, names in kinds.items() if names)


def _some(names: list[str]) -> str:
    shown = " ".join(repr(name[:64]) for name in sorted(names)[:_NAMES_SHOWN])
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else "")
