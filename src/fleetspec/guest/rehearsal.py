"""Runs an agent's command once, so that a fresh template caches the files that it reads."""

import contextlib
import dataclasses
import time
from pathlib import Path

from fleetspec.guest import filesystem, image, processes, readiness
from fleetspec.guest.channel import Message
from fleetspec.guest.workspace import launcher

SECONDS = 20


def rehearse(args: Message, address: str) -> Message:
    program = image.with_environment(image.program(args), {})
    deadline = time.monotonic() + SECONDS
    if args["port"] == image.NO_PORT:  # Its work will be commands, which start in a shell.
        launcher.preload()
        program = dataclasses.replace(program, command=["/bin/bash", "-l", "-c", ""])
    with (
        filesystem.throwaway_root(program.user),
        contextlib.suppress(OSError),  # a command that cannot run is reported at its start
        processes.spawn_main(program) as agent,
    ):
        while agent.poll() is None and time.monotonic() < deadline:
            if readiness.find_port(address, program.ports(args["port"]), None)[1] is None:
                break
            time.sleep(0.1)
        processes.kill_all()
    filesystem.keep_only(Path("/dev/shm"), [])
    return {}
