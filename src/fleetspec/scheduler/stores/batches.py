"""Groups stores by driver, and converts driver failures to `StoreError`s without secrets."""

import asyncio
import contextlib
import importlib
import re
import time
import traceback
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from fleetspec.scheduler.stores import archive, naming, probe
from fleetspec.scheduler.stores.driver import Driver, DriverError
from fleetspec.scheduler.stores.records import Store, StoreError
from fleetspec.scheduler.system.errors import describe, harmless

T = TypeVar("T")

# Each module has FAMILY, Driver and diff. Imports are lazy, as a host may lack a client library.
_MODULES = {
    "postgres": "postgres.driver",
    "pgvector": "postgres.driver",
    "redis": "redis.driver",
    "chroma": "chroma.driver",
    "command": "command",
}


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = time.monotonic() + seconds


class Batch:
    """The stores that one driver handles together, such as two schemas in one database."""

    def __init__(self, stores: list[Store]) -> None:
        self.stores = stores
        self.name = ", ".join(store.name for store in stores)
        with translating_errors(stores):
            self.module = importlib.import_module(f"{__package__}.{_MODULES[stores[0].type]}")
            self.driver: Driver = self.module.Driver(stores)

    async def run(self, work: Awaitable[T], deadline: Deadline) -> T:
        with translating_errors(self.stores, self.driver):
            try:
                async with asyncio.timeout_at(deadline.at):
                    return await work
            except TimeoutError:
                message = (
                    f"did not finish in {deadline.seconds:g} s; check the store, and try again"
                )
                raise DriverError("unavailable", message) from None

    def captures(self, paths: Mapping[str, str]) -> dict[str, Path]:
        for store in self.stores:
            if store.name not in paths:
                message = "the checkpoint has no capture of it; choose a later one"
                raise StoreError("invalid", store.name, message)
            archive.summary(Path(paths[store.name]), self.module.FAMILY)
        return {store.name: Path(paths[store.name]) for store in self.stores}


def by_driver(stores: Sequence[Store]) -> list[Batch]:
    together: dict[object, list[Store]] = {}
    for store in stores:
        key: object = store.name
        if store.url and store.type in ("postgres", "pgvector"):
            key = (naming.server(store)[1:], naming.user(store))
        together.setdefault(key, []).append(store)
    return [Batch(members) for members in together.values()]


@contextlib.contextmanager
def translating_errors(stores: Sequence[Store], driver: Driver | None = None) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        failure = (
            error if isinstance(error, DriverError) else driver and driver.translate_error(error)
        )
        failure = failure or _unexpected(error)
        message = harmless(_without_secrets(str(failure), stores), 1200)
        raise StoreError(failure.code, ", ".join(s.name for s in stores), message) from None


def _unexpected(error: Exception) -> DriverError:
    if isinstance(error, probe.Unsafe):
        return DriverError("invalid", str(error))
    if isinstance(error, ImportError):
        message = f"this host lacks the library {error.name}; run `fleetspec apply`"
        return DriverError("failed", message)
    if isinstance(error, OSError):
        return DriverError("failed", describe(error))
    where = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(where.filename).name}:{where.lineno}"
    return DriverError("failed", f"{type(error).__name__} at {place}: {error}")


def _without_secrets(text: str, stores: Sequence[Store]) -> str:
    for store in stores:
        secrets = [store.url.strip()]
        with contextlib.suppress(ValueError):
            parts = urlsplit(store.url.strip())
            secrets += [parts.password or "", unquote(parts.password or "")]
            secrets += parse_qs(parts.query).get("password", [])
        for secret in filter(None, secrets):
            text = text.replace(secret, "***")
    return re.sub(r"://[^\s/]*@", "://***@", text)
