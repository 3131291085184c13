"""An application: mixed load through the ingress, and what the ingress costs."""

import asyncio
import collections
import http.client
import json
import random
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import installed

# isort: split
import aiohttp
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fleetspec.contract import control, layout
from fleetspec.scheduler import network

PORT = 8443
TRUST = ssl.create_default_context(cafile=installed.RELEASE / layout.TLS_CERT_FILE)
CLIENTS = {"demo": "web", "other": "app"}
EVENTS = 5
# A wake and a sleep take one emulated CPU about 5 s, and a visit may need two of each.
SECONDS_PER_VISIT = 8
# Between a visit's requests. The long ones end about when the agent is being put to sleep.
PAUSES = (0, 0, 0.2, 0.5, 1, 2.5, 3.5)


def authorization(tenant):
    token = installed.RELEASE / layout.client_tokens_dir(tenant, CLIENTS[tenant]) / "0"
    return {"Authorization": f"Bearer {token.read_text().strip()}"}


def prefix(tenant, agent, key):
    return f"/v1/agents/{tenant}/{agent}/{quote(key, safe='')}/-"


class Through:
    """One TLS connection to the ingress, kept alive."""

    def __init__(self, tenant, agent, key):
        self.prefix, self.headers = prefix(tenant, agent, key), authorization(tenant)
        self.line = http.client.HTTPSConnection("127.0.0.1", PORT, context=TRUST, timeout=900)
        self.line.connect()

    def ask(self, path="/", body=None):
        self.line.request("POST" if body else "GET", self.prefix + path, body, self.headers)
        reply = self.line.getresponse()
        answer = reply.read()
        assert reply.status == 200, answer
        return answer


class Direct(Through):
    """Plain HTTP from inside the VM's namespace. The agent closes each connection."""

    def __init__(self, pid):
        self.prefix, self.headers, self.namespace = "", {}, network.Namespace.of_process(pid)

    def ask(self, path):
        self.line = http.client.HTTPConnection(layout.GUEST_ADDRESS)
        self.line.sock = self.namespace.socket()
        self.line.sock.connect((layout.GUEST_ADDRESS, 8080))
        return super().ask(path)


def timed(work, *args):
    started = time.monotonic()
    work(*args)
    return time.monotonic() - started


def cipher_speed():
    """Emulated AES is slow, and a download over TLS pays for it at both ends."""
    size = 2**21
    return size / timed(AESGCM(bytes(32)).encrypt, bytes(12), bytes(size), None)


def cost(address, pid):
    ways = {
        "direct": [Direct(pid) for _ in range(4)],
        "ingress": [Through(*address) for _ in range(4)],
    }
    samples = {way: collections.defaultdict(list) for way in ways}
    small, size, each = "/zeros?64", 2**21, 10
    for caller in ways["ingress"]:
        caller.ask(small)  # the ingress soon closes a connection that has shown no token

    def together(callers):
        with ThreadPoolExecutor(len(callers)) as pool:
            list(pool.map(lambda caller: [caller.ask(small) for _ in range(each)], callers))

    for _ in range(3):
        for way, callers in ways.items():
            first = callers[0]
            samples[way]["latency"] += [timed(first.ask, small) for _ in range(20)]
            samples[way]["requests"].append(each * len(callers) / timed(together, callers))
            samples[way]["bytes"].append(size / timed(first.ask, f"/zeros?{size}"))
    return samples


class Load:
    def __init__(self, seconds, users):
        self.seconds = seconds
        self.users = [(list(CLIENTS)[n % 2], f"user{n}@example.com") for n in range(users)]
        self.answered, self.refused, self.lost = (collections.Counter() for _ in range(3))
        self.acknowledged = {user: set() for user in self.users}
        self.slowest, self.restarts = 0, []

    async def run(self):
        timeout = aiohttp.ClientTimeout(total=300)
        async with aiohttp.ClientSession(timeout=timeout) as self.session:
            self.session._retry_connection = False  # it would hide a lost request
            self.end = time.monotonic() + self.seconds
            steady, *others = self.users
            await asyncio.gather(self.restart(), self.persist(steady), *map(self.visit, others))
            missing = [await self.missing(user) for user in self.users]
        return {
            "answered": dict(self.answered),
            "refused": dict(self.refused),
            "lost": dict(self.lost),
            "writes_acknowledged": sum(map(len, self.acknowledged.values())),
            "writes_missing": sum(missing),
            "slowest_seconds": round(self.slowest, 1),
            "restart_seconds": self.restarts,
        }

    async def restart(self):
        for thirds_left in (2, 1):
            await asyncio.sleep(self.end - self.seconds * thirds_left / 3 - time.monotonic())
            started = time.monotonic()
            command = ("systemctl", "restart", layout.SCHEDULER_UNIT)
            assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0
            self.restarts.append(round(time.monotonic() - started, 1))

    async def persist(self, user):
        """One user never pauses long, so that every restart meets requests."""
        dice = random.Random(user[1])
        while await self.pause(dice.uniform(0, 1.5)):
            await self.act(user, dice)

    async def visit(self, user):
        dice, period = random.Random(user[1]), SECONDS_PER_VISIT * len(self.users)
        wait = min(period, self.seconds) * self.users.index(user) / len(self.users)
        while await self.pause(wait):
            for _ in range(5):
                await self.act(user, dice)
                await self.pause(dice.choice(PAUSES))
            wait = period * dice.uniform(0.4, 1.4)

    async def pause(self, seconds):
        await asyncio.sleep(min(seconds, self.end - time.monotonic()))
        return time.monotonic() < self.end

    async def act(self, user, dice):
        kind, fact = dice.choice(["read", "read", "write", "write", "stream"]), str(dice.random())
        path = {"read": "/", "write": "/write", "stream": f"/events?{EVENTS}"}[kind]
        started = time.monotonic()
        try:
            status, refusal, body = await self.send(user, path, fact if kind == "write" else None)
        except (aiohttp.ClientError, OSError) as error:
            self.lost[f"{kind}: {type(error).__name__}"] += 1
            return
        self.slowest = max(self.slowest, time.monotonic() - started)
        if refusal:
            self.refused[refusal] += 1
        elif status != 200 or (kind == "stream" and body.count(b"data:") != EVENTS):
            self.lost[f"{kind}: a wrong reply with status {status}"] += 1
        else:
            self.answered[kind] += 1
            if kind == "write":
                self.acknowledged[user].add(fact)

    async def send(self, user, path, body=None):
        """Only a 429 or 503 of the ingress's own, with Retry-After, counts as a clear refusal."""
        tenant, key = user
        url = f"https://127.0.0.1:{PORT}{prefix(tenant, 'busy', key)}{path}"
        async with self.session.request(
            "POST" if body else "GET", url, data=body, headers=authorization(tenant), ssl=TRUST
        ) as reply:
            refusal = "Retry-After" in reply.headers and reply.headers.get(control.REFUSED_HEADER)
            return reply.status, refusal, await reply.read()

    async def missing(self, user):
        """Writes that are not both in the agent's memory and on its disk."""
        status, _, body = await self.send(user, "/")
        state = json.loads(body) if status == 200 else {"memory": (), "disk": ()}
        return len(self.acknowledged[user] - (set(state["memory"]) & set(state["disk"])))
