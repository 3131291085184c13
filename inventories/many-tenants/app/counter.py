"""Stands in for your agent: it counts its visits, in memory."""

import itertools
import os
from wsgiref.simple_server import make_server

visits = itertools.count(1)


def application(request, respond):
    respond("200 OK", [("Content-Type", "text/plain")])
    if request["PATH_INFO"] == "/healthz":
        return [b"ok\n"]
    return [f"{os.environ['TEAM']}: visit {next(visits)}\n".encode()]


make_server("", 8080, application).serve_forever()
