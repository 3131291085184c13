"""Loopback ports for servers that tests start by number."""

import collections
import os
import socket

_MOST_RESERVED = 200  # Each takes a descriptor.
_reserved = collections.deque()


def free_port():
    """Return a port that refuses connections until the caller's server listens on it.

    A socket stays bound to the port, so the kernel gives it to no other program meanwhile, nor
    during a server's restart. A server that sets SO_REUSEADDR can still listen there.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        _reserved.append(holder.detach())
    if len(_reserved) > _MOST_RESERVED:
        os.close(_reserved.popleft())
    return port
