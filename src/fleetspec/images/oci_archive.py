"""Container images in an archive, as docker, podman, buildx or skopeo save them.

The pin is the image's id, the digest of its configuration, which covers every layer. So saving
the same image again, in any format, changes nothing.

skopeo's archive transports are not used. They miss containerd's tags, refuse an index that lists
several platforms directly, and need root to unpack an OCI archive.
"""

import contextlib
import functools
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from fleetspec.contract.host import fingerprint
from fleetspec.images import cache, extraction, manifests
from fleetspec.images.extraction import ImageError, quoted
from fleetspec.images.manifests import Config, Contents, Descriptor, ImageManifest
from fleetspec.spec.oci import Archived

MAX_MANIFESTS = 1000
_NAMES = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_SAVE = "make it with `docker save` or `podman save`"


class _Listed(msgspec.Struct, frozen=True, rename="pascal"):
    """An entry of manifest.json."""

    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


@dataclass(frozen=True)
class _Found:
    id: str
    names: tuple[str, ...]
    contents: Contents


def look_up(source: Archived) -> str:
    def identify(target: Path) -> None:
        with _images(source, target.parent) as images:
            target.write_text(_chosen(images, source.tag).id)

    # The result is cached, because a compressed archive must be read to its end.
    _check_exists(source)
    file = source.path.stat()
    state = (str(source.path), source.tag, file.st_ino, file.st_size, file.st_ctime_ns)
    return cache.entry("archives", fingerprint(state), identify).read_text()


@contextlib.contextmanager
def fetched(source: Archived, pin: str | None, scratch: Path) -> Iterator[Contents]:
    """Without a pin, the archive must hold one image."""
    with _images(source, scratch) as images:
        pinned = next((i for i in images if i.id == pin), None) if pin else _chosen(images, None)
        if pinned is None:
            raise ImageError(
                f"the archive no longer holds the pinned image {pin}; "
                "put that one back, or run `fleetspec lock --update`"
            )
        yield pinned.contents


def _check_exists(source: Archived) -> None:
    if not source.path.is_file():
        raise ImageError(f"{source.path} is not a file; {_SAVE}")


def _chosen(images: list[_Found], tag: str | None) -> _Found:
    names = sorted({name for image in images for name in image.names})
    known = f"write PATH:TAG with one of {', '.join(map(quoted, names[:8]))}"
    if tag:
        endings = (f"/{tag}", f"/{tag}:latest")
        images = [i for i in images if any(f"/{name}".endswith(endings) for name in i.names)]
        if not images:
            raise ImageError(f"the archive has no such tag; {known if names else 'leave it out'}")
    fit = manifests.for_hosts([(image.contents.config, image) for image in images])
    if len({image.id for image in fit}) > 1:
        raise ImageError(f"the archive holds several images; {known if names else 'save just one'}")
    return fit[0]


@contextlib.contextmanager
def _images(source: Archived, scratch: Path) -> Iterator[list[_Found]]:
    _check_exists(source)
    path, expanded = source.path, scratch / "archive.tar"
    try:
        with path.open("rb") as file:
            if extraction.is_compressed(file):
                extraction.expand(file, expanded, extraction.MAX_BYTES)
                path = expanded
        with extraction.opened(path) as tar:
            yield _Archive(tar).images()
    except extraction.DAMAGE as error:
        raise ImageError(f"it is not a whole tar archive ({error}); {_SAVE}") from None
    expanded.unlink(missing_ok=True)


class _Archive:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self.tar = tar
        self.members: dict[str, tarfile.TarInfo] = {}
        self.manifests = 0
        for count, member in enumerate(tar):
            if count >= extraction.MAX_ENTRIES or member.size < 0:
                raise EOFError("its entries do not end")
            self.members[posixpath.normpath(member.name)] = member

    def images(self) -> list[_Found]:
        """List the images. Since Docker 25 an archive has two lists, and either may be longer."""
        found: list[_Found] = []
        if "index.json" in self.members:
            found += self._indexed(self.read("index.json"), None, ())
        if "manifest.json" in self.members:
            for each in manifests.decode(self.read("manifest.json"), list[_Listed], "manifest"):
                found.append(self._image(each.config, each.layers or [], each.repo_tags or []))
        if not found:
            raise ImageError(f"the archive holds no image; {_SAVE}, not with `export`")
        return found

    def _indexed(self, raw: bytes, digest: str | None, names: tuple[str, ...]) -> Iterator[_Found]:
        self._count()
        manifest = manifests.decode(raw, ImageManifest, "manifest", digest)
        if manifest.config:
            config, *layers = map(_blob, (manifest.config, *(manifest.layers or ())))
            if all(name in self.members for name in (config, *layers)):
                yield self._image(config, layers, list(names))
        for each in manifest.manifests or ():
            # An index may list platforms that were never pulled.
            if _blob(each) in self.members:
                own = (name for key, name in (each.annotations or {}).items() if key in _NAMES)
                yield from self._indexed(self.read(_blob(each)), each.digest, (*names, *own))

    def _image(self, config: str, layers: list[str], names: list[str]) -> _Found:
        self._count()
        data = self.read(config)
        contents = Contents(
            manifests.decode(data, Config, "configuration"),
            [functools.partial(self.open, layer) for layer in layers],
        )
        return _Found(manifests.digest_of(data), tuple(names), contents)

    def _count(self) -> None:
        self.manifests += 1
        if self.manifests > MAX_MANIFESTS:
            raise ImageError(f"the archive has over {MAX_MANIFESTS} manifests; save just one image")

    def open(self, name: str) -> IO[bytes]:
        with contextlib.suppress(KeyError):
            if file := self.tar.extractfile(self.members[posixpath.normpath(name)]):
                return file
        raise ImageError(f"the archive lacks {quoted(name)}; save it again")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read(extraction.MAX_READ)


def _blob(descriptor: Descriptor) -> str:
    return f"blobs/{descriptor.digest.replace(':', '/')}"
