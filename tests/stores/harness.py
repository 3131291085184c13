"""The store client without `await`, and stores to give it."""

import contextlib
import os
import tempfile
from pathlib import Path

import msgspec
import pytest

from fleetspec.scheduler.stores.records import Store, StoreError
from tests.support.stores import OPERATOR_PASSWORD


def fresh():
    return os.urandom(8).hex()


def store(type, url="", name="memory", **keys):
    return Store(name=name, type=type, url=url, **{"tenant": "acme", "instance": fresh(), **keys})


def moved(stores):
    """The same stores, for a new instance."""
    instance = fresh()
    return [msgspec.structs.replace(each, instance=instance) for each in stores]


def paths(captures):
    return {name: Path(captured.path) for name, captured in captures.items()}


def prints(captures):
    return {name: captured.fingerprint for name, captured in captures.items()}


@contextlib.contextmanager
def refused(code, *words):
    with pytest.raises(StoreError) as caught:
        yield
    message = str(caught.value)
    assert caught.value.code == code, message
    assert all(word in message for word in words), message
    assert OPERATOR_PASSWORD not in message


class Blocking:
    def __init__(self, run, client, directory):
        self.run, self.client, self.directory = run, client, directory
        self.unfinished = None

    def __getattr__(self, name):
        return lambda *args, **options: self.run(getattr(self.client, name)(*args, **options))

    def url(self, *stores, password="first", **options):
        """The guest's, for the first of them."""
        return self.grant(stores, password, **options)[stores[0].name].url

    def capture(self, stores, *, after_fix=lambda: None, **options):
        async def capturing():
            directory = Path(tempfile.mkdtemp(dir=self.directory))
            async with self.client.capture(stores, directory) as capture:
                self.unfinished = await capture.fix(**options)
                after_fix()
                return await capture.copy()

        return self.run(capturing())

    def restore(self, stores, captures):
        token = fresh()
        self.stage(stores, paths(captures), token)
        self.switch(stores, paths(captures), token)
        assert self.fingerprints(stores) == prints(captures)

    def lines(self, store, before, after, **options):
        files = paths(before)[store.name], paths(after)[store.name]
        return self.diff(store, *files, **options).lines()
