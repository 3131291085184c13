"""Running `fleetspec` as a user does: in a process of its own, here with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PROGRAM = Path(sys.executable).with_name("fleetspec")


def start(*args, cwd=None, env=None, program=PROGRAM):
    """Start the command in its own session, with text pipes. `env` adds to the environment."""
    # So that a test contacts no release page, unless whoever runs it asks for the official one.
    defaults = {"FLEETSPEC_LAB_FIRECRACKER": "fallback"}
    return subprocess.Popen(
        [program, *map(str, args)],
        cwd=cwd,
        env={**defaults, **os.environ, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def finish(process, *, input=None, timeout=120, check=True):
    """Wait for a started command. It must never end in a traceback, nor fail if `check`."""
    late = ""
    try:
        stdout, stderr = process.communicate(input, timeout)
    except subprocess.TimeoutExpired:
        late = f" after its deadline of {timeout}s"
        stdout, stderr = _interrupt(process)
    except BaseException:
        _interrupt(process)
        raise
    crashed = "Traceback (most recent call last)" in stderr and "fleetspec/cli/main.py" in stderr
    if late or crashed or (check and process.returncode != 0):
        words = " ".join([Path(process.args[0]).name, *process.args[1:]])
        raise AssertionError(f"`{words}` exited {process.returncode}{late}\n{stdout}\n{stderr}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def fleetspec(*args, cwd=None, env=None, input=None, timeout=120, check=True, program=PROGRAM):
    process = start(*args, cwd=cwd, env=env, program=program)
    return finish(process, input=input, timeout=timeout, check=check)


def _interrupt(process):
    for number in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=20)
    return "", ""
