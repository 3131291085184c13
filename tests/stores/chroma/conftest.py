"""Chroma behind nginx, and a loop in a thread, so that proxies answer while a test waits."""

import asyncio
import contextlib
import threading

import pytest

from fleetspec.scheduler.stores.client import Stores
from tests.stores.chroma.guests import Guest
from tests.stores.harness import Blocking, store
from tests.support.stores import Chroma, ChromaFront


@pytest.fixture(scope="package")
def chroma():
    with Chroma() as server:
        yield server


@pytest.fixture(scope="package")
def front(chroma):
    with ChromaFront(chroma) as server:
        yield server


@pytest.fixture(scope="package")
def daemon():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(120)

    stores = Stores()
    yield run, stores
    run(stores.close())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def client(daemon, tmp_path):
    return Blocking(*daemon, tmp_path)


@pytest.fixture
def guests(client, front):
    """Gives a new instance that has its password and its proxy."""
    with contextlib.ExitStack() as stack:

        def guest(url=front.url, **keys):
            own = store("chroma", url, "vector_index", **keys)
            return stack.enter_context(contextlib.closing(Guest(client, own)))

        yield guest


@pytest.fixture
def guest(guests):
    return guests()
