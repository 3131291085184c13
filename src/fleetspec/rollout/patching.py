"""gevent's patching. It is process-wide, and must come before ssl or paramiko is imported."""

import gevent.monkey


def patch() -> None:
    gevent.monkey.patch_all()
