"""Images that another fleet built and ran. The lock pins each by the digest of its drive."""

import re
from collections.abc import Mapping
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.spec import Fleet, Image

_PIN = r"image-\w+@sha256:[0-9a-f]{64}"


def key(image: str) -> str:
    return f"promoted/{image}"


def pin(artifact: str, digest: str) -> str:
    """`artifact` is the name that the other fleet gave the image."""
    return f"{artifact}@sha256:{digest}"


def held(fleet: Fleet, recorded: Mapping[str, str]) -> dict[str, str]:
    keys = (key(name) for name, image in fleet.images.items() if image.is_promoted)
    return {k: recorded[k] if re.fullmatch(_PIN, recorded.get(k, "")) else "@" for k in keys}


def digest(image: str, pins: Mapping[str, str]) -> str:
    return pins.get(key(image), "").partition("@sha256:")[2]


def name(image: Image, pins: Mapping[str, str]) -> str:
    """Without a pin, the name is a placeholder for offline commands."""
    return f"image-{digest(image.name, pins)[:32] or f'unpromoted-{image.name}'}"


def never_build(target: Path, image: Image) -> None:
    raise FleetspecError(
        f"images.{image.name} is promoted, so it is never built here; "
        f"run `fleetspec promote {image.name}`, and then `fleetspec apply`"
    )
