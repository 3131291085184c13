"""Reports an apply as it goes, as lines for people or as JSON events for programs."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

QUIET_SECONDS = 30


class Reporter:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._output = sys.stdout  # A fleet's deploys print to standard error meanwhile.
        self._last = time.monotonic()
        self.width = 0  # of the hosts' names

    def event(self, kind: str, line: str | None, **fields: object) -> None:
        """`line` is for people, who are told nothing if it is None."""
        if kind != "waiting":
            self._last = time.monotonic()
        if self._as_json:
            line = msgspec.json.encode({"event": kind, "time": time.time(), **fields}).decode()
        # A closed pipe must not stop an apply halfway through a host.
        with contextlib.suppress(BrokenPipeError):
            if line is not None:
                print(line, file=self._output, flush=True)

    def say(self, text: str) -> None:
        self.event("message", text, text=text)

    def step(self, host: str, stage: str, text: str) -> None:
        line = f"{host:<{self.width}}  {stage:<9}  {text}"
        self.event("step", line, host=host, stage=stage, text=text)

    @contextlib.contextmanager
    def working(self, uploads: Callable[[], dict[str, float]] = dict) -> Iterator[None]:
        """Show that a long step is alive. `uploads` gives the share sent to each host."""
        done, self._last = threading.Event(), time.monotonic()

        def show() -> None:
            shown = 0.0
            while not done.wait(QUIET_SECONDS / 10):
                if (now := time.monotonic()) - max(self._last, shown) >= QUIET_SECONDS:
                    shown, seconds, shares = now, round(now - self._last), uploads()
                    sent = "".join(f"; {host} has {share:.0%}" for host, share in shares.items())
                    line = f"... still working after {seconds} s{sent}"
                    self.event("waiting", line, seconds=seconds, uploads=shares)

        threading.Thread(target=show, daemon=True).start()
        try:
            yield
        finally:
            done.set()
