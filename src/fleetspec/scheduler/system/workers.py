"""Spreads work that releases the GIL, such as compression and encryption, over all cores."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """Leaving the block waits for every thread, so enter it after opening the files they use."""

    def __init__(self) -> None:
        self._count = os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(self._count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield the results in order. Only a few are held at once, however many items there are."""
        rest = iter(items)
        first = list(itertools.islice(rest, 2))
        if min(len(first), self._count) < 2:  # A thread would only add its start-up.
            yield from map(work, itertools.chain(first, rest))
            return
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in itertools.chain(first, rest):
            pending.append(self._threads.submit(work, item))
            if len(pending) > 2 * self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
