import subprocess
import sys

PROGRAM = """
import signal, time
from fleetspec.cli import main

class Interrupted:
    def __del__(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)

@main.app.command()
def wait():
    Interrupted()
    time.sleep(60)

main.main()
"""


def test_an_interrupt_during_a_destructor_ends_the_command():
    done = subprocess.run([sys.executable, "-c", PROGRAM, "wait"], capture_output=True, text=True)
    assert done.returncode != 0 and "Traceback" not in done.stderr
