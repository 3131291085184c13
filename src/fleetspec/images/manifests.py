"""The JSON of container images, in Docker's dialect and OCI's: only the fields that we use."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Annotated, TypeVar

import msgspec

from fleetspec.images.extraction import ImageError, quoted

T = TypeVar("T")
Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]


class Platform(msgspec.Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""


class Descriptor(msgspec.Struct, frozen=True):
    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class ImageManifest(msgspec.Struct, frozen=True):
    """An index, which has `manifests`, or an image's manifest, which has the other fields."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class HealthCheck(msgspec.Struct, frozen=True, rename="pascal"):
    test: list[str] | None = None
    timeout: int = 0  # in nanoseconds


class Process(msgspec.Struct, frozen=True, rename="pascal"):
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    env: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None
    volumes: dict[str, object] | None = None
    stop_signal: str | None = None
    exposed_ports: dict[str, object] | None = None
    healthcheck: HealthCheck | None = None


class RootFs(msgspec.Struct, frozen=True):
    diff_ids: list[Digest] | None = None  # of each layer, decompressed


class Config(Platform, frozen=True):
    config: Process | None = None
    rootfs: RootFs = RootFs()


@dataclass(frozen=True)
class Contents:
    """An image whose configuration has been checked against its pin, and its layers not yet."""

    config: Config
    layers: Sequence[Callable[[], IO[bytes]]]


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def decode(data: bytes, kind: type[T], what: str, digest: str | None = None) -> T:
    if digest and digest_of(data) != digest:
        raise ImageError(f"its {what} does not match the digest {digest}; get the image again")
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ImageError(f"its {what} is not valid ({error}); build the image again") from None


def for_hosts(offers: Sequence[tuple[Platform, T]]) -> list[T]:
    """Return the offers for linux/amd64 that need the lowest CPU variant."""
    fit = [
        (platform.variant.removeprefix("v1"), offer)
        for platform, offer in offers
        if (platform.os, platform.architecture) == ("linux", "amd64")
    ]
    if not fit:
        # `unknown` marks an attestation.
        names = {f"{p.os}/{p.architecture}" for p, _ in offers if p.os not in ("", "unknown")}
        offered = ", ".join(map(quoted, sorted(names)[:8])) or "no platform"
        raise ImageError(
            f"it is for {offered}, and hosts run linux/amd64; build it with --platform linux/amd64"
        )
    least = min(variant for variant, _ in fit)
    return [offer for variant, offer in fit if variant == least]
