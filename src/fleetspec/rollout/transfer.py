"""Moves instances and shards between hosts, through the operator's own connections."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import urlencode

from fleetspec.contract import control, transit
from fleetspec.engine import runner
from fleetspec.placement.ownership import Move
from fleetspec.rollout.target import Target
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, RefusedError

# The timeout of a step that reads a whole disk, or copies one.
STEP_SECONDS = 6 * 3600

_TRIES = 3


def carry_out(
    moves: Iterable[Move], targets: Mapping[str, Target], should_stop: Callable[[], bool]
) -> dict[Move, str | None]:
    """Map each attempted move to its failure or None. A host receives one unit at a time."""
    outcomes: dict[Move, str | None] = {}
    queues = defaultdict(list)
    for move in moves:
        queues[move.target].append(move)

    def work(queue: list[Move]) -> None:
        for move in queue:
            if should_stop():
                return
            source, target = targets[move.source], targets[move.target]
            try:
                count = _move(move, source, target)
            except HostError as error:
                outcomes[move] = f"{move.what} was not moved to {move.target}: {error}"
                source.say("move", f"failed: {move.what}: {error}")
            else:
                outcomes[move] = None
                if count or move.ceded:
                    source.say("move", f"{move.what} is now on {move.target}")

    runner.in_parallel(work, queues.values())
    return outcomes


def _move(move: Move, source: Target, target: Target) -> int:
    unit, count = transit.Unit(unit=move.unit), 0
    with source.scheduler() as sender, target.scheduler() as receiver:
        try:
            if not move.ceded:
                _copy(move, sender, receiver, final=False)
                count = _transfer_ownership(move, sender, receiver)
            receiver.call(control.TAKE, unit, timeout=STEP_SECONDS)
        finally:
            with contextlib.suppress(HostError):  # The unit also unlocks with the host.
                sender.call(control.LET_GO, unit)
    return count


def _transfer_ownership(move: Move, sender: Control, receiver: Control, tries: int = _TRIES) -> int:
    count = _copy(move, sender, receiver, final=True)
    try:
        sender.call(control.CEDE, transit.Cession(unit=move.unit, to=move.target))
    except RefusedError as error:
        if error.code != "unavailable" or tries == 1:
            raise
        return _transfer_ownership(move, sender, receiver, tries - 1)
    return count


def _copy(move: Move, sender: Control, receiver: Control, *, final: bool) -> int:
    departure = transit.Departure(unit=move.unit, final=final)
    ids = sender.call(control.DEPART, departure, timeout=STEP_SECONDS)
    if not (ids or final):
        return 0
    asked = transit.Landing(unit=move.unit, instances=tuple(ids), final=final)
    shipments = sender.call(control.PACK, asked, timeout=STEP_SECONDS) if ids else []
    for shipment in shipments:
        for item in receiver.call(control.EXPECT, shipment, timeout=STEP_SECONDS):
            query = urlencode({"unit": move.unit, "instance": shipment.instance, "item": item})
            pass_on(f"{transit.CARGO_PATH}?{query}", sender, receiver)
    sent = tuple(shipment.instance for shipment in shipments)
    landing = transit.Landing(unit=move.unit, instances=sent, final=final)
    receiver.call(control.LAND, landing, timeout=STEP_SECONDS)
    return len(sent)


def pass_on(path: str, sender: Control, receiver: Control) -> None:
    download = sender.send("GET", path, {}, None, STEP_SECONDS)
    if download.status >= 400:
        raise download.refusal()
    length = {"Content-Length": download.headers["Content-Length"]}
    upload = receiver.send("PUT", path, length, download.chunks(), STEP_SECONDS)
    if upload.status >= 400:
        raise upload.refusal()
    upload.read()
