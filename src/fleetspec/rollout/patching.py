"""gevent's patching. It is process-wide, and must come before ssl or paramiko is imported."""

import signal

import gevent
import gevent.monkey


def patch() -> None:
    gevent.monkey.patch_all()
    main = gevent.getcurrent()

    def interrupt(*_: object) -> None:
        # Raised in whichever greenlet happened to be running, it would print a traceback.
        if gevent.getcurrent() is main:
            raise KeyboardInterrupt
        gevent.get_hub().loop.run_callback_threadsafe(main.throw, KeyboardInterrupt)

    signal.signal(signal.SIGINT, interrupt)
