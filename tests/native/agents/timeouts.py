"""Lets a test cancel a turn at a moment of its choice, as a timeout would."""

import asyncio

from common import DATA


def cancellable(reply):
    async def run(prompt):
        turn, signal = asyncio.ensure_future(reply(prompt)), DATA / "cancel"
        while not (turn.done() or signal.exists()):
            await asyncio.sleep(0.02)
        signal.unlink(missing_ok=True)
        turn.cancel()
        await asyncio.wait([turn])
        return "cancelled" if turn.cancelled() else turn.result()

    return run
