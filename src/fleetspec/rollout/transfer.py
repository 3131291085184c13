"""Carrying units from host to host, through the operator's own connections."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import urlencode

from fleetspec.contract import control, transit
from fleetspec.engine import runner
from fleetspec.placement.custody import Move
from fleetspec.rollout.target import Target
from fleetspec.ssh.control import Control
from fleetspec.ssh.errors import HostError, RefusedError

# For a step that reads a whole disk, or copies one.
STEP_SECONDS = 6 * 3600

_TRIES = 3


def carry_out(
    moves: Iterable[Move], targets: Mapping[str, Target], should_stop: Callable[[], bool]
) -> dict[Move, str | None]:
    """For each that was tried, why it failed. A host takes one unit at a time."""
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
    with source.scheduler() as giver, target.scheduler() as taker:
        try:
            if not move.ceded:
                _copy(move, giver, taker, final=False)
                count = _hand_over(move, giver, taker)
            taker.call(control.TAKE, unit, timeout=STEP_SECONDS)
        finally:
            with contextlib.suppress(HostError):  # the hold also ends with the host's lock
                giver.call(control.LET_GO, unit)
    return count


def _hand_over(move: Move, giver: Control, taker: Control, tries: int = _TRIES) -> int:
    count = _copy(move, giver, taker, final=True)
    try:
        giver.call(control.CEDE, transit.Cession(unit=move.unit, to=move.target))
    except RefusedError as error:
        if error.code != "unavailable" or tries == 1:
            raise
        return _hand_over(move, giver, taker, tries - 1)
    return count


def _copy(move: Move, giver: Control, taker: Control, *, final: bool) -> int:
    departure = transit.Departure(unit=move.unit, final=final)
    ids = giver.call(control.DEPART, departure, timeout=STEP_SECONDS)
    if not (ids or final):
        return 0
    asked = transit.Landing(unit=move.unit, instances=tuple(ids), final=final)
    shipments = giver.call(control.PACK, asked, timeout=STEP_SECONDS) if ids else []
    for shipment in shipments:
        for item in taker.call(control.EXPECT, shipment, timeout=STEP_SECONDS):
            query = urlencode({"unit": move.unit, "instance": shipment.instance, "item": item})
            pass_on(f"{transit.CARGO_PATH}?{query}", giver, taker)
    sent = tuple(shipment.instance for shipment in shipments)
    landing = transit.Landing(unit=move.unit, instances=sent, final=final)
    taker.call(control.LAND, landing, timeout=STEP_SECONDS)
    return len(sent)


def pass_on(path: str, giver: Control, taker: Control) -> None:
    cargo = giver.send("GET", path, {}, None, STEP_SECONDS)
    if cargo.status >= 400:
        raise cargo.refusal()
    length = {"Content-Length": cargo.headers["Content-Length"]}
    receipt = taker.send("PUT", path, length, cargo.chunks(), STEP_SECONDS)
    if receipt.status >= 400:
        raise receipt.refusal()
    receipt.read()
