"""Compares an instance's pins with the spec's, and decides which differences block it."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from fleetspec.contract.groups import GroupConfig, Pins
from fleetspec.contract.host import fingerprint

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Difference:
    layer: str
    text: str
    holds: bool  # whether it blocks the instance, whose state would be wrong under the new value

    def __str__(self) -> str:
        return f"{self.layer}: {self.text}"


def declared(group: GroupConfig) -> Pins:
    """Return the pins that the spec alone determines."""
    prompts = {store.name: store.prompts for store in group.stores if store.prompts}
    return Pins(chat=group.chat, embedding=group.embedding, prompts=prompts)


def keeping(saved: Pins, current: Pins) -> Pins:
    """Return the current pins, but with the prompts and chat model that a restore brought back."""
    prompts = {name: saved.prompts.get(name, now) for name, now in current.prompts.items()}
    return msgspec.structs.replace(current, chat=saved.chat or current.chat, prompts=prompts)


def edition(pins: Pins) -> str:
    """Hash the pins that `keeping` keeps. When the spec's hash changes, the spec applies again."""
    return fingerprint((pins.chat, {name: p.commit for name, p in pins.prompts.items()}))


def differences(saved: Pins, current: Pins) -> list[Difference]:
    """List the pins that changed. A pin that only one side has is no difference."""
    found = []
    if saved.embedding and current.embedding and saved.embedding != current.embedding:
        text = f"embedding {saved.embedding} -> {current.embedding}"
        found.append(Difference("models", text, True))
    if saved.chat and current.chat and saved.chat != current.chat:
        found.append(Difference("models", f"chat {saved.chat} -> {current.chat}", False))
    for name, then in saved.prompts.items():
        if (now := current.prompts.get(name, then)).commit != then.commit:
            found.append(Difference(name, f"commit {then.commit[:12]} -> {now.commit[:12]}", False))
    for name, tools in saved.tools.items():
        if changed := _tool_changes(tools, current.tools.get(name, tools)):
            found.append(Difference(name, changed, True))
    for name, place in saved.places.items():
        if current.places.get(name, place) != place:
            found.append(Difference(name, f"{place} -> {current.places[name]}", True))
    return found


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
