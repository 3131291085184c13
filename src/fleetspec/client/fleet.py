"""Sends one request to many hosts in parallel."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fleetspec.client.host import HostClient
from fleetspec.client.remote import RemoteFleet, RemoteHost
from fleetspec.client.schedulers import Named, Scheduler
from fleetspec.errors import FleetspecError
from fleetspec.spec import Fleet, Host

PARALLEL = 32

Answer = TypeVar("Answer")
_Host = TypeVar("_Host", bound=Named)
_Client = TypeVar("_Client", bound=Scheduler)

AnyFleet = Fleet | RemoteFleet


@dataclass(frozen=True)
class Answers(Generic[Answer]):
    """The results and the failures, by host name and in the order asked."""

    results: dict[str, Answer]
    failures: dict[str, FleetspecError]


def connect(host: Host | RemoteHost) -> Scheduler:
    return host if isinstance(host, RemoteHost) else HostClient(host)


def ask_schedulers(
    hosts: Iterable[Host | RemoteHost], ask: Callable[[Scheduler], Answer]
) -> Answers[Answer]:
    return _in_parallel(hosts, connect, ask)


def ask_hosts(hosts: Iterable[Host], ask: Callable[[HostClient], Answer]) -> Answers[Answer]:
    """Like `ask_schedulers`, for work that needs SSH."""
    return _in_parallel(hosts, HostClient, ask)


def _in_parallel(
    hosts: Iterable[_Host],
    open_client: Callable[[_Host], _Client],
    ask: Callable[[_Client], Answer],
) -> Answers[Answer]:
    asked = list(hosts)
    names = [host.name for host in asked]
    waiting = iter(asked)  # The threads share it, so each host is asked once.
    results: dict[str, Answer] = {}
    failures: dict[str, FleetspecError] = {}
    bugs: list[Exception] = []

    def work() -> None:
        for host in waiting:
            try:
                with open_client(host) as client:
                    results[host.name] = ask(client)
            except FleetspecError as error:
                failures[host.name] = error
            except Exception as error:
                bugs.append(error)

    # A pool's threads would hold up Ctrl-C until the slowest host had answered.
    threads = [threading.Thread(target=work, daemon=True) for _ in names[:PARALLEL]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if bugs:
        raise bugs[0]
    return Answers(
        {name: results[name] for name in names if name in results},
        {name: failures[name] for name in names if name in failures},
    )
