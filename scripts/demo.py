"""`make demo`: from a bare host to an agent that sleeps and wakes. It checks all that it shows."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FLEETSPEC = Path(sys.executable).with_name("fleetspec")
AGENT = "demo/notes"
# A host also keeps one spare Firecracker, which has no VM.
FIND_VMS = "ps -e -L -o comm | grep fc_vcpu || echo none"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="fleetspec-demo-") as directory:
        demo = Demo(directory)
        try:
            demo.show()
            if os.environ.get("STAY"):
                say("Open the console. Ctrl-C ends the demo.")
                with contextlib.suppress(KeyboardInterrupt):
                    demo.run("console")
        finally:
            say("Tear the lab down.")
            demo.run("lab", "down", ".")
    say("The agent slept with no process, and woke with its memory and its disk intact.")


class Demo:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def show(self) -> None:
        say("Start a bare host, and write a fleet for it.")
        self.run("lab", "up", ".")

        say("Provision it. On an emulated host this takes a few minutes.")
        self.run("apply", "--yes")

        say("Talk to the agent. It counts requests in memory, and keeps notes on its disk.")
        self.call("buy milk")
        before = self.call("water the plants")
        expect(before["notes"] == ["buy milk", "water the plants"], "both notes are kept")
        expect("fc_vcpu" in self.vms(), "it runs in a Firecracker VM")

        say("Put it to sleep. Left idle for 30 seconds, it would do so by itself.")
        self.run("agent", "sleep", AGENT)
        self.run("agent", "list")
        expect(self.state() == "asleep", "it is asleep")
        expect(self.vms() == "none", "the host runs no VM")

        say("The next request wakes it.")
        after = self.call("call home")
        expect(after["served"] == before["served"] + 1, "its counter in memory went on")
        expect(after["pid"] == before["pid"], "it is the same process inside the guest")
        expect(after["notes"] == [*before["notes"], "call home"], "its notes are all there")
        expect(self.state() == "awake", "it is awake")

    def call(self, note: str) -> Any:
        return json.loads(self.read("agent", "call", AGENT, "/", "--data", note))

    def vms(self) -> str:
        return self.read("lab", "ssh", ".", "lab-1", "--", FIND_VMS)

    def state(self) -> str:
        instances = json.loads(self._execute(("agent", "list", "--json"), subprocess.PIPE))
        return str(next(one["state"] for one in instances if one["name"] == AGENT))

    def run(self, *words: str) -> None:
        print(f"$ fleetspec {shlex.join(words)}", flush=True)
        self._execute(words, None)

    def read(self, *words: str) -> str:
        print(f"$ fleetspec {shlex.join(words)}", flush=True)
        output = self._execute(words, subprocess.PIPE)
        print(output, flush=True)
        return output

    def _execute(self, words: tuple[str, ...], stdout: int | None) -> str:
        with subprocess.Popen(
            [FLEETSPEC, *words],
            cwd=self.directory,
            env={**os.environ, "FLEETSPEC_FLEET": self.directory},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            text=True,
        ) as process:
            try:
                output, _ = process.communicate()
            except KeyboardInterrupt:
                # It must have let go of the lab before that can be torn down.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.terminate()
                process.wait()
                raise
        if process.returncode != 0:
            sys.exit(f"demo failed: `fleetspec {shlex.join(words)}` exited {process.returncode}")
        return (output or "").strip()


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def expect(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"demo failed: expected that {claim}")
    print(f"checked: {claim}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
