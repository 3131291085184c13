"""Reads hosts from what `terraform output -json` prints."""

import json
import sys
from pathlib import Path
from typing import Any

from fleetspec.inventory.listing import Listing, Settings
from fleetspec.spec import Position, Problem, SpecError
from fleetspec.spec.problems import suggest
from fleetspec.spec.text import MAX_FILE_BYTES, decode, read_text

_ADDRESSES = ("address", "public_ip", "ipv4_address", "access_public_ipv4", "ip", "private_ip")
_KEYS = ("group", "labels", "ssh", "storage", "capacity", "peer_address", "host_key", "kvm")


def read(source: str, output: str | None) -> Listing:
    """`source` is a file, or `-`. `output` names the one that lists the hosts."""
    if source == "-":
        text = decode(sys.stdin.buffer.read(MAX_FILE_BYTES), "standard input")
        listing = Listing("standard input", text)
    else:
        listing = Listing(source, read_text(Path(source)))
    value = _chosen(listing, output)
    if isinstance(value, dict):
        entries = list(value.items())
    else:
        entries = [(_name(each), each) for each in (value if isinstance(value, list) else [value])]
    for name, entry in entries:
        if isinstance(entry, str) and entry:
            listing.add(name, {"address": entry})
        elif isinstance(entry, dict) and _address(entry):
            listing.add(name, _settings(listing, name, entry))
        else:
            listing.note(
                name or "an entry", f"is left out, as it has none of {', '.join(_ADDRESSES)}"
            )
    listing.require_a_host()
    return listing


def _chosen(listing: Listing, output: str | None) -> Any:
    def refusal(message: str, line: int = 1) -> SpecError:
        return SpecError([Problem(Position(listing.file, line), message)])

    advice = "give what `terraform output -json` prints"
    try:
        outputs = json.loads(listing.text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"this is not JSON; {advice}", getattr(error, "lineno", 1)) from None
    if not isinstance(outputs, dict) or not all(
        isinstance(each, dict) and "value" in each for each in outputs.values()
    ):
        raise refusal(f"this is not a list of outputs; {advice}, without an output's name")
    name = output or (next(iter(outputs)) if len(outputs) == 1 else "hosts")
    if name not in outputs:
        choice = suggest(name, outputs, "run `terraform apply` first")
        raise refusal(f"there is no output `{name[:100]}` for --output; {choice}")
    return outputs[name]["value"]


def _address(entry: dict[str, Any]) -> Any:
    return next(filter(None, map(entry.get, _ADDRESSES)), None)


def _name(entry: Any) -> str:
    if isinstance(entry, dict):
        return str(entry.get("name") or entry.get("hostname") or _address(entry) or "")
    return entry if isinstance(entry, str) else ""


def _settings(listing: Listing, name: str, entry: dict[str, Any]) -> Settings:
    settings = {"address": _address(entry), **{key: entry[key] for key in _KEYS if key in entry}}
    if entry.get("private_ip") not in (None, "", settings["address"]):
        settings.setdefault("peer_address", entry["private_ip"])
    if others := sorted(entry.keys() - {"name", "hostname", *_ADDRESSES, *_KEYS}):
        listing.note(name, f"has keys that are not imported: {', '.join(others)[:200]}")
    return settings
