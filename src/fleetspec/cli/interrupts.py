"""Keeps an interrupt from being lost when it arrives while a destructor runs."""

import signal
import sys

_RETRY_SECONDS = 0.1


def raise_again(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards what a destructor or this hook raises, so a timer raises it afterwards."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
    else:
        sys.__unraisablehook__(unraisable)
