"""`agent wake --cold --stranded`, on a stand-in for a host's scheduler."""

import json
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from fleetspec.cli import queries
from fleetspec.client import RefusedError, fleet, stranded
from fleetspec.contract import control
from tests.support import specs


class Scheduler:
    host = SimpleNamespace(name="alpha")

    def __init__(self, directory):
        self.directory = directory
        self.instances, self.causes, self.reasons = {}, {}, {}
        self.started, self.broken = [], set()
        self.awake, self.most_awake = set(), 0
        self._lock = threading.Lock()

    def add(self, name, *, is_stranded=True, reason="idle", **fields):
        tenant, agent, key = name.split("/")
        self.instances[name] = control.InstanceInfo(
            name=name, tenant=tenant, agent=agent, key=key, host="alpha", state="asleep", **fields
        )
        self.reasons[name] = reason
        if is_stranded:
            self.causes[name] = "it was saved under another CPU"

    def run(self, *options):
        return specs.run("agent", "wake", *options, "-f", self.directory)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    channel, close = __enter__, __exit__

    def call(self, call, request=None, timeout=None):
        if request is None:
            return dict(self.causes) if call is control.STRANDED else [*self.instances.values()]
        name = request.instance
        if call is control.SNAPSHOTS:
            return [SimpleNamespace(kind="sleep", reason=self.reasons[name])]
        with self._lock:
            if call is control.SLEEP:
                self.awake.discard(name)
            elif call is control.WAKE:
                assert request.cold
                self.started.append(name)
                self.awake.add(name)
                self.most_awake = max(self.most_awake, len(self.awake))
                if self.instances[name].agent in self.broken:
                    raise RefusedError("alpha", "unavailable", "it is not coherent")
                del self.causes[name]
        return self.instances[name]


@pytest.fixture
def host(tmp_path, monkeypatch):
    agents = {name: {"per_user": {"max": 2}} for name in ("clerk", "guide")}
    scheduler = Scheduler(specs.write(tmp_path, specs.document(agents)))
    monkeypatch.setattr(fleet, "HostClient", lambda _: scheduler)
    return scheduler


def test_thousands_are_listed_first_and_only_a_few_are_awake_at_once(host):
    for number in range(2000):
        host.add(f"sales/clerk/{number}")
    host.add("sales/clerk/sound", is_stranded=False)
    asked = host.run("--cold", "--stranded")
    assert (asked.returncode, host.started) == (2, [])
    assert asked.stdout.count("it was saved under another CPU") == 2000
    assert host.run("--cold", "--stranded", "--yes").returncode == 0
    assert (len(host.started), host.causes, host.awake) == (2000, {}, set())
    assert host.most_awake <= 4
    assert host.run("--cold", "--stranded").stdout == "No sleeper is stranded.\n"


def test_one_that_was_awake_before_the_reboot_stays_awake(host):
    host.add("sales/clerk/idle")
    host.add("sales/clerk/busy", reason="shutdown")
    host.add("sales/guide/other")
    done = host.run("sales/clerk", "--cold", "--stranded", "--yes", "--json")
    assert json.loads(done.stdout)["started"] == ["sales/clerk/busy", "sales/clerk/idle"]
    assert host.awake == {"sales/clerk/busy"}


def test_memory_that_became_good_while_the_operator_decided_is_kept(host, monkeypatch):
    def decide(*_):
        host.instances["sales/clerk/a"] = replace(host.instances["sales/clerk/a"], generation=2)
        del host.causes["sales/clerk/b"]

    host.add("sales/clerk/a")
    host.add("sales/clerk/b")
    monkeypatch.setattr(queries, "confirm", decide)
    done = host.run("--cold", "--stranded")
    assert (done.returncode, host.started, done.stdout.count("skipped")) == (0, [], 2)


def test_a_failing_agent_and_evidence_are_spared_and_the_others_go_on(host):
    for number in range(10):
        host.add(f"sales/clerk/{number}")
    host.add("sales/guide/held", quarantined=True)
    host.add("sales/guide/free")
    host.broken.add("clerk")
    done = host.run("--cold", "--stranded", "--yes", "--parallel", "1")
    assert host.started[stranded.MOST_FAILURES :] == ["sales/guide/free"]
    assert (done.returncode, host.awake) == (1, set())
    assert "sales/guide/held: it is quarantined" in done.stderr


@pytest.mark.parametrize(
    "options",
    ["", "--cold", "--stranded", "sales/clerk/a --cold --dry-run", "slaes --cold --stranded"],
)
def test_a_wrong_command_line_starts_nothing(host, options):
    host.add("sales/clerk/a")
    assert (host.run(*options.split(), "--yes").returncode, host.started) == (2, [])
