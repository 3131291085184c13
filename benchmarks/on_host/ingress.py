"""Times bulk transfers and wakes through the ingress, on the lab host. Prints JSON."""

import collections
import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time

from wake import SETTLE_SECONDS, control

AGENT, STREAMER = "demo/subject", "other/streamer"
GUEST = ("100.127.255.254", 8080)
ENDLESS = f"/zeros?{2**40}"
STREAMS = 100
TRUST = ssl.create_default_context(cafile="/etc/fleetspec/current/secrets/ingress/cert")
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "x"}
PING, ECHO = b"\x81\x01\0\0\0\0x", b"\x81\x01x"


def send(agent, target="/", body=None, headers=None):
    line = http.client.HTTPSConnection("127.0.0.1", 8443, context=TRUST, timeout=600)
    sent = {"Authorization": f"Bearer {TOKENS[agent]}", **(headers or {})}
    line.request("PUT" if body else "GET", f"/v1/agents/{agent}/-{target}", body, sent)
    return line


def timed(*request):
    began = time.monotonic()
    reply = send(AGENT, *request).getresponse()
    assert reply.status == 200 and reply.read()
    return time.monotonic() - began


def past_the_ingress(pid):
    """Ask for the endless reply from inside the VM's namespace."""
    with open("/proc/thread-self/ns/net") as home, open(f"/proc/{pid}/ns/net") as theirs:
        os.setns(theirs)
        line = socket.create_connection(GUEST)
        os.setns(home)
    line.sendall(f"GET {ENDLESS} HTTP/1.0\r\n\r\n".encode())
    return line


@contextlib.contextmanager
def reading(line):
    def read():
        while not enough.is_set():
            assert line.recv(2**16)

    enough = threading.Event()
    (reader := threading.Thread(target=read)).start()
    time.sleep(4 * SETTLE_SECONDS)
    yield
    assert reader.is_alive()
    enough.set()
    reader.join()
    line.close()


def wakes(samples, turns):
    pid = control("wake", instance=STREAMER)["pid"]
    loads = {
        "wake_through": lambda: send(STREAMER, ENDLESS).sock,
        "wake_past": lambda: past_the_ingress(pid),
    }
    for _ in range(turns):
        for name, load in loads.items():
            control("sleep", instance=AGENT)
            with reading(load()):
                samples[name].append(timed())
    control("sleep", instance=STREAMER)


def streams_cut():
    """Count the WebSockets that no longer echo after a restart, and then after a kill."""
    lines = [send(AGENT, "/echo", headers=UPGRADE).sock for _ in range(STREAMS)]
    assert all(b" 101 " in line.recv(4096) for line in lines)

    def echoes(line):
        with contextlib.suppress(OSError):
            line.sendall(PING)
            return line.recv(16) == ECHO
        return False

    for command in (["restart"], ["kill", "--kill-whom=main", "--signal=KILL"]):
        subprocess.run(["systemctl", *command, "fleetspec-scheduler"], check=True)
        time.sleep(SETTLE_SECONDS)
        timed()
        lines = list(filter(echoes, lines))
    return STREAMS - len(lines)


if __name__ == "__main__":
    size, turns = map(int, sys.argv[1:3])
    TOKENS = dict(zip((AGENT, STREAMER), sys.argv[3:], strict=True))
    samples = collections.defaultdict(list)
    timed()
    for _ in range(turns):
        samples["loopback_down"].append(timed(f"/zeros?{size}"))
        samples["loopback_up"].append(timed("/", bytes(size)))
    wakes(samples, 3 * turns)
    print(json.dumps({**samples, "cut": streams_cut()}))
