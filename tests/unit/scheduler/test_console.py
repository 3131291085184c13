"""The tail of a VM's console, through a real named pipe."""

import asyncio
import os

from fleetspec.scheduler.vm.console import Console

PANIC = b"Kernel panic - not syncing"


def test_a_panic_after_a_flood_is_kept_and_the_flood_is_not(tmp_path):
    async def flood():
        os.mkfifo(pipe := tmp_path / "console")
        console = Console()
        console.open(pipe)
        with pipe.open("wb") as guest:
            # This blocks until the console has drained the pipe twice.
            await asyncio.to_thread(guest.write, b"." * 140_000 + PANIC)
        console.close()
        return console.tail()

    tail = asyncio.run(asyncio.wait_for(flood(), 60))
    assert tail.endswith(b"." * 8000 + PANIC) and len(tail) <= 16384
