"""Times workspaces through the ingress, and disturbs their transfers. Prints JSON."""

import base64
import collections
import contextlib
import hashlib
import http.client
import json
import random
import ssl
import subprocess
import sys
import time

from wake import SETTLE_SECONDS

TRUST = ssl.create_default_context(cafile="/etc/fleetspec/current/secrets/ingress/cert")
INSTANCES, SERVER = "/v1/tenants/demo/instances", "/v1/agents/demo/server/-/file"
COPY_TURNS = 3
TRANSFER_BYTES = 8 * 2**20
UNIT = "fleetspec-scheduler"


def connect():
    return http.client.HTTPSConnection("127.0.0.1", 8443, context=TRUST, timeout=600)


def send(method, path, body=None, headers=None, line=None):
    line = line or connect()
    key = {"Authorization": f"Bearer {TOKEN}"} if path.startswith("/v1") else {"X-API-Key": TOKEN}
    content = json.dumps(body) if isinstance(body, dict) else body
    line.request(method, path, content, key | (headers or {}))
    if (reply := line.getresponse()).status >= 300:
        raise http.client.HTTPException(reply.status, reply.read())
    return reply


def ask(*request, **options):
    return json.loads(send(*request, **options).read() or "null")


def first_output(instance, command, line=None):
    path = f"{INSTANCES}/{instance}/processes"
    process = ask("POST", path, {"command": ["/bin/bash", "-l", "-c", command]}, line=line)["id"]
    for event in send("GET", f"{path}/{process}/output", line=line):
        if event.startswith(b"data: "):
            return base64.b64decode(json.loads(event[6:])["chunks"][0]["data"]).decode()
    raise AssertionError("it gave no output")


@contextlib.contextmanager
def timing(name):
    time.sleep(SETTLE_SECONDS)
    (line := connect()).connect()
    began = time.monotonic()
    yield line
    samples[name].append(time.monotonic() - began)
    line.close()


def create_and_wake():
    with timing("create") as line:
        instance = ask("POST", INSTANCES, {"agent": "base"}, line=line)["id"]
        assert first_output(instance, "echo hello", line) == "hello\n"
    ask("POST", f"{INSTANCES}/{instance}/sleep")
    time.sleep(2 * SETTLE_SECONDS)
    with timing("wake") as line:
        assert first_output(instance, "echo hello", line) == "hello\n"
    ask("DELETE", f"{INSTANCES}/{instance}")


def copies(size):
    """Both ways lead to one instance. Its agent writes and syncs the file, as a workspace does."""
    instance, data = ask("POST", INSTANCES, {"agent": "server"})["id"], random.randbytes(size)
    ways = {"workspace": f"{INSTANCES}/{instance}/files?path=/stored", "ingress": SERVER}
    ask("PUT", ways["workspace"], data)  # The first also has the host allocate the guest's memory.
    for _ in range(COPY_TURNS):
        for name, path in ways.items():
            with timing(f"{name}_up") as line:
                ask("PUT", path, data, line=line)
            with timing(f"{name}_down") as line:
                received = send("GET", path, line=line).read()
            assert received == data
    ask("DELETE", f"{INSTANCES}/{instance}")


def disturb(sandbox, how):
    """A sleep waits for an open request, so a pause forces one."""
    if how == "sleep":
        ask("POST", f"/sandboxes/{sandbox}/pause")
        ask("POST", f"/sandboxes/{sandbox}/connect", {"timeout": 7200})
    elif how == "restart":
        subprocess.run(["systemctl", "restart", UNIT], check=True)
    elif how == "kill":
        subprocess.run(["systemctl", "kill", "--kill-whom=main", "--signal=KILL", UNIT], check=True)


def upload(sandbox, data, earlier, how):
    """Return the outcome, and what the file now holds."""

    def halves():
        yield data[: len(data) // 2]
        time.sleep(SETTLE_SECONDS)
        disturb(sandbox, how)
        yield data[len(data) // 2 :]

    outcome, allowed = "whole", [data]
    try:
        ask("PUT", f"{INSTANCES}/{sandbox}/files?path=/file", halves())
    except (OSError, http.client.HTTPException):
        outcome, allowed = "failed", [data, earlier]
    digest = first_output(sandbox, "sha256sum /file")[:64]
    held = next((each for each in allowed if hashlib.sha256(each).hexdigest() == digest), None)
    return ("corrupt", earlier) if held is None else (outcome, held)


def download(sandbox, data, how):
    try:
        reply = send("GET", f"{INSTANCES}/{sandbox}/files?path=/file")
        start = reply.read(2**16)
        disturb(sandbox, how)
        return "whole" if start + reply.read() == data else "corrupt"
    except (OSError, http.client.HTTPException):
        return "failed"


def transfers(count):
    """Of every 25, eight are disturbed while they run, and six come just after a disturbance."""
    sandbox = ask("POST", "/v2/sandboxes", {"templateID": "base", "timeout": 7200})["sandboxID"]
    ask("PUT", f"{INSTANCES}/{sandbox}/files?path=/file", held := b"first")
    during = dict(
        enumerate(("sleep", "sleep", "restart", "restart", "kill", "kill", "sleep", "sleep"))
    )
    before = {10: "restart", **dict.fromkeys((11, 14, 17, 20, 23), "sleep")}
    for number in range(count):
        disturb(sandbox, before.get(number % 25))
        how = during.get((number + 23) % 25)
        if number % 2:
            yield download(sandbox, held, how)
        else:
            outcome, held = upload(sandbox, random.randbytes(TRANSFER_BYTES), held, how)
            yield outcome
    ask("DELETE", f"/sandboxes/{sandbox}")


if __name__ == "__main__":
    TOKEN, (turns, size, count) = sys.argv[1], map(int, sys.argv[2:])
    samples = collections.defaultdict(list)
    create_and_wake()
    samples.clear()
    for _ in range(turns):
        create_and_wake()
    if size:
        copies(size)
    print(json.dumps({**samples, "transfers": list(transfers(count))}))
