"""gevent's patching. It is process-wide, and must come before ssl or paramiko is imported."""

import signal

import gevent
import gevent.events
import gevent.monkey


def patch() -> None:
    # gevent would search every installed package for plugins, 25 times over. We use none.
    gevent.events.notify_and_call_entry_points = gevent.events.notify
    gevent.monkey.patch_all()
    main = gevent.getcurrent()

    def interrupt(*_: object) -> None:
        # Raised in whichever greenlet happened to be running, it would print a traceback.
        if gevent.getcurrent() is main:
            raise KeyboardInterrupt
        gevent.get_hub().loop.run_callback_threadsafe(main.throw, KeyboardInterrupt)

    signal.signal(signal.SIGINT, interrupt)
