"""Waiting for a host, and expecting a command to fail."""

import threading
import time
from concurrent.futures import Future


def eventually(condition, seconds=30):
    deadline, pause = time.monotonic() + seconds, 0.02
    while not condition():
        assert time.monotonic() < deadline, f"not so after {seconds} s"
        time.sleep(pause := min(2 * pause, 0.3))


def fails(lab, *args, status=1, **options):
    """All that the command printed."""
    result = lab.run(*args, check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def in_background(work, *arguments, **options):
    """Return its Future. Unlike a pool's, this thread does not keep a failed test waiting."""

    def run():
        try:
            future.set_result(work(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=run, daemon=True).start()
    return future
