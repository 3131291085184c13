"""The S3 client. Every failure becomes an `OperationError` that holds no secret."""

import asyncio
import contextlib
import copy
import functools
import os
import re
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from fleetspec.contract import layout
from fleetspec.contract.host import fingerprint
from fleetspec.scheduler.system import files, tasks
from fleetspec.scheduler.system.errors import UNTRUSTED, OperationError, harmless
from fleetspec.scheduler.system.release import Release

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode
    from obstore.store import S3Config, S3Store

PART_BYTES = 8 * 2**20
PAGE = 1000  # objects in one request's listing

_SMALL_SECONDS = 20
_DOWNLOADS_AT_ONCE = 4
_MOST_PARTS = 10_000
_REFUSES_MATCH = "it refuses If-Match with the right ETag, quoted or not"


class Stored(NamedTuple):
    content: bytes
    version: str


class Listed(NamedTuple):
    name: str  # below the directory that was listed
    version: str  # It is comparable only with other listings'.
    size: int
    written: float  # by the store's clock


class Bucket:
    def __init__(self, release: Release, artifacts: Path) -> None:
        config = release.host.backup
        assert config is not None
        python = "{}.{}".format(*sys.version_info)
        library = str(artifacts / layout.libraries_artifact(release.host.artifacts.bucket, python))
        if library not in sys.path:
            sys.path.append(library)
        # A bucket's root keeps its spelling, since hosts store the identity made from it.
        url = config.url.rstrip("/") if urlsplit(config.url).path.strip("/") else config.url
        self.identity = fingerprint((url, config.endpoint))
        server = urlsplit(config.endpoint or "").netloc.rpartition("@")[2]
        self.address = f"{config.url} at {server}" if server else config.url
        self.uploaded = 0
        self.unquotes_etags = False  # Spaces and some releases of Ceph refuse a quoted If-Match.
        self._config, self._url = config, url
        self._fleet, self._keys = release.host.fleet, release.backup_keys

    @functools.cached_property
    def _store(self) -> "S3Store":
        """It is made at first use, so that its faults cannot stop the scheduler's start."""
        from obstore.store import S3Store  # only hosts that back up have it

        url, endpoint = urlsplit(self._url), (self._config.endpoint or "").rstrip("/")
        is_plain = endpoint.startswith("http:")
        config = self._login()
        if endpoint:
            config["endpoint"] = endpoint
        return S3Store(
            url.netloc,
            prefix=f"{url.path}/{fingerprint(self._fleet)}".strip("/"),
            config=config,
            region=self._config.region,
            disable_bulk_delete=True,  # Not every store has it, and objects go one at a time.
            client_options={
                "allow_http": is_plain,
                # Without TLS there is none to check, and the host may have no authorities to load.
                "allow_invalid_certificates": is_plain,
                "timeout": timedelta(hours=6),
                # MinIO hangs up after refusing a write, which would fail the next request.
                "pool_max_idle_per_host": "0",
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=_SMALL_SECONDS)},
        )

    def _login(self) -> "S3Config":
        """The client asks the metadata service whenever it is given no key, and never otherwise."""
        if self._config.instance_role:
            address = os.environ.get("AWS_METADATA_ENDPOINT")
            return {"metadata_endpoint": address} if address else {}
        key_id, secret, *token = self._keys
        login: S3Config = {"access_key_id": key_id, "secret_access_key": secret}
        if token:
            login["session_token"] = token[0]
        return login

    async def get(self, name: str, seconds: float = _SMALL_SECONDS) -> Stored | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            async with asyncio.timeout(seconds):
                found = await self._store.get_async(name)
                version = found.meta["e_tag"] or ""
                return Stored(bytes(await found.bytes_async()), version)
        return None

    async def put(self, name: str, content: bytes) -> None:
        with self._explained():
            async with asyncio.timeout(_timeout(len(content))):
                await self._store.put_async(name, content)
        self.uploaded += len(content)

    async def swap(self, name: str, content: bytes, version: str | None) -> bool:
        """Write only over `version`, or over nothing if that is None. Return whether it did."""
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        if version and self.unquotes_etags:
            version = version.strip('"')
        with self._explained(), contextlib.suppress(AlreadyExistsError, PreconditionError):
            mode: PutMode = "create" if version is None else {"e_tag": version}
            async with asyncio.timeout(_SMALL_SECONDS):
                await self._store.put_async(name, content, mode=mode)
            self.uploaded += len(content)
            return True
        return False

    async def upload(self, name: str, path: Path) -> None:
        with path.open("rb") as file, self._explained():
            size = os.fstat(file.fileno()).st_size
            part = max(PART_BYTES, size // _MOST_PARTS + 1)
            async with asyncio.timeout(_timeout(size)):
                await self._store.put_async(name, path, chunk_size=part, max_concurrency=2)
        self.uploaded += size

    async def download_all(self, wanted: Mapping[str, Path]) -> None:
        """Download objects to these paths, a few at a time."""
        await tasks.for_each(wanted.items(), lambda item: self.download(*item), _DOWNLOADS_AT_ONCE)

    async def download(self, name: str, path: Path) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            with self._explained():
                try:
                    async with asyncio.timeout(_SMALL_SECONDS):
                        found = await self._store.get_async(name)
                except FileNotFoundError:
                    raise OperationError("damaged", f"{name} is missing from the bucket") from None
                stream = found.stream(files.CHUNK)
                while True:
                    async with asyncio.timeout(_timeout(files.CHUNK)):
                        piece = await anext(stream, None)
                    if not piece:
                        return
                    yield bytes(piece)

        await files.receive(path, pieces())

    async def list(self, directory: str) -> set[str]:
        """Return the names of the objects below a directory, relative to it."""
        return {each.name async for page in self.pages(directory) for each in page}

    async def pages(self, directory: str, after: str = "") -> AsyncIterator[Sequence[Listed]]:
        """Yield the objects below a directory, or all if it is empty, in the order of names."""
        prefix = f"{directory}/" if directory else ""
        offset = prefix + after if after else None
        with self._explained():
            pages = self._store.list_async(directory or None, offset=offset, chunk_size=PAGE)
        while page := await self._next(pages):
            yield [
                Listed(
                    each["path"].removeprefix(prefix),
                    each["e_tag"] or "",
                    each["size"],
                    each["last_modified"].timestamp(),
                )
                for each in page
            ]

    async def _next(self, pages: AsyncIterator[Sequence["ObjectMeta"]]) -> Sequence["ObjectMeta"]:
        with self._explained():
            async with asyncio.timeout(_SMALL_SECONDS):
                return await anext(pages, None) or ()

    async def delete(self, name: str) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            async with asyncio.timeout(_SMALL_SECONDS):
                await self._store.delete_async(name)

    async def require_conditional_writes(self) -> None:
        """Tests the store, and sets `unquotes_etags` to the form that passed the test."""
        trial = copy.copy(self)  # No other write may use a form that is still being tested.
        for trial.unquotes_etags in (False, True):
            try:
                fault = await trial._probe()
            except OperationError as error:
                if "NotImplemented" not in str(error):
                    raise
                fault = "it says NotImplemented"
            if fault != _REFUSES_MATCH:
                break
        if fault:
            raise OperationError(
                "conflict",
                f"{self._url} does not honour conditional writes ({fault}), so two hosts could own "
                "one instance. Use a store that does, such as Amazon S3, Cloudflare R2, "
                "DigitalOcean Spaces, or a recent MinIO or Ceph. Google Cloud Storage does not "
                "through its S3 API; see Backup in docs/operations.md",
            )
        self.unquotes_etags = trial.unquotes_etags

    async def _probe(self) -> str | None:
        """Returns what is wrong with the store's conditional writes, if anything."""
        name = f"probes/{os.urandom(8).hex()}"
        if not await self.swap(name, b"1", None):
            return "it refuses If-None-Match for a new object"
        try:
            first = await self.get(name)
            if not (first and first.version):
                return "it gives no ETag for a new object"
            if await self.swap(name, b"2", None):
                return "it ignores If-None-Match"
            if not await self.swap(name, b"3", first.version):
                return _REFUSES_MATCH
            return "it ignores If-Match" if await self.swap(name, b"4", first.version) else None
        finally:
            await self.delete(name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except TimeoutError:
            raise OperationError("unavailable", f"{self._url} did not answer in time") from None
        except (BaseError, OSError, ValueError) as error:
            # The server's own words may quote the key's id, and what was signed.
            message = harmless(f"{self._url}: {_cause(str(error))}")
            raise OperationError("unavailable", message) from None


def _cause(text: str) -> str:
    if re.search(r"//[^/\s]+/latest/(api/token|meta-data/)", text):
        return (
            "the host got no credentials from its instance role; attach a role and enable the "
            "metadata service, or give `backup` keys in place of `instance_role`"
        )
    if "<Code>ExpiredToken<" in text:
        return "it says ExpiredToken; renew the keys and `backup.session_token`, and apply"
    if code := re.search(r"<Code>(\w+)</Code>", text) or re.search(r"status code: (\d+)", text):
        return f"it says {code[1]}; check the store, and `backup`"
    if "certificate" in text.lower():
        return UNTRUSTED
    return "it cannot be reached; check the store, and `backup`"


def _timeout(size: int) -> float:
    return 3 * _SMALL_SECONDS + size / 2**17
