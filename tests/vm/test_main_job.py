"""A bare host is provisioned, and a real microVM sleeps and wakes on it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetspec.contract import control, layout
from tests.support.lab_host import SCHEDULER, STORAGE
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.needs("subject")

TIMED_REQUESTS = """
import http.client, json, socket, time
for _ in range(2):
    link = http.client.HTTPConnection("localhost")
    link.sock = socket.socket(socket.AF_UNIX)
    link.sock.connect("/run/fleetspec/control.sock")
    before = time.time()
    link.request("GET", "/v1/call", headers={"Fleetspec-Instance": "demo/sleeper"})
    print(before, json.load(link.getresponse())["time"], time.time())
"""


@pytest.mark.full
def test_the_host_is_provisioned(lab, host):
    server = lab.testinfra(lab.hosts[0])
    for unit in layout.ENABLED_UNITS:
        assert server.run(f"systemctl is-active {unit} && systemctl is-enabled {unit}").succeeded
    assert all(server.package(name).is_installed for name in layout.PACKAGES)
    assert (server.file(STORAGE).mode, server.file(STORAGE).user) == (0o700, "root")
    assert server.file(layout.CONTROL_SOCKET).mode == 0o600
    assert server.file(f"{layout.CURRENT}/{layout.tenant_keys_dir('demo')}/0").mode == 0o600
    jailer = server.check_output(f"{STORAGE}/artifacts/{host.firecracker()}/jailer --version")
    assert f"v{host.call(control.STATUS).firecracker_version}" in jailer
    assert lab.run("verify").returncode == 0


def test_the_health_gate_slept_and_woke_a_vm_and_left_nothing(site, host):
    assert re.search(r"probe +slept in .* woke in", site.first_apply)
    assert host.leftovers() == set()


def test_a_second_apply_changes_and_restarts_nothing(lab, host, subject):
    subject.write("one")
    footprint = (
        f"find /etc/fleetspec {STORAGE}/artifacts -printf '%p %C@\\n' | sort | sha256sum; "
        "systemctl show -p InvocationID 'fleetspec-*'"
    )
    before = host.sh(footprint), subject.info
    assert "No changes" in lab.run("apply", "--yes").stdout
    assert lab.run("plan", "--check").returncode == 0
    assert (host.sh(footprint), subject.info) == before


@pytest.mark.needs("notes")
def test_the_commands_take_the_demo_agent_through_a_sleep(lab, host, agents):
    notes = agents("demo/notes")

    def listed():
        return next(i for i in lab.json("agent", "list") if i["name"] == notes.name)

    assert listed()["state"] == "new"
    first = json.loads(lab.run("agent", "call", notes.name, "/", "--data", "héllo $(id)").stdout)
    assert (first["served"], first["notes"]) == (1, ["héllo $(id)"])
    pid = notes.info.pid

    lab.run("agent", "sleep", notes.name)
    assert (listed()["state"], host.sh(f"test -e /proc/{pid} || echo gone")) == ("asleep", "gone")
    assert '"POST / HTTP/1.1" 200' in lab.run("agent", "logs", notes.name).stdout
    assert notes.info.state == "asleep"

    assert "generation 2: booted and coherent" in lab.run("agent", "wake", notes.name).stdout
    assert notes.ask() == {**first, "served": 2}
    done = lab.run(
        "agent", "exec", notes.name, "--", "sh", "-c", 'echo "$0"; exit 7', "a b;", check=False
    )
    assert (done.returncode, done.stdout) == (7, "a b;\n")
    assert "Nothing needs attention" in lab.run("status").stdout


@pytest.mark.full
@pytest.mark.needs("notes")
def test_mistakes_get_a_clear_message(lab, subject):
    assert "did you mean demo/notes?" in fails(lab, "agent", "wake", "demo/note", status=2)
    assert "answered with status 404" in fails(lab, "agent", "call", subject.name, "/missing")
    assert subject.ask("/a b?q=é\r\nX: y")["path"] == "/a%20b?q=%C3%A9%0D%0AX:%20y"
    missing = subject.call(control.EXEC, command=("nope",))
    assert (missing.status, b"cannot run nope" in missing.stderr) == (127, True)
    assert subject.call(control.EXEC, command=("sleep", "99"), timeout=0.5).timed_out


def test_each_vm_has_its_own_jail_uid_cgroup_and_namespace(host, agents):
    seen = []
    for agent in (agents("demo/crowd/1"), agents("demo/crowd/2")):
        agent.ask()
        info = agent.info
        uid, cgroup, network, root, limit, seccomp = host.sh(
            f"cd /proc/{info.pid}; stat -c %u task; cat cgroup; readlink ns/net; "
            "ls root | xargs; cat /sys/fs/cgroup/$(cut -d/ -f2- cgroup)/memory.max; "
            "grep Seccomp: status"
        ).splitlines()
        assert int(uid) > 65535
        assert cgroup == f"0::/{layout.VMS_CGROUP}/{info.id}"
        assert "disk.ext4" in root.split() and "etc" not in root.split()
        assert 256 * 2**20 < int(limit) < 512 * 2**20
        assert seccomp.endswith("2")
        seen += [uid, network]
    assert len({*seen, host.sh("readlink /proc/1/ns/net")}) == 5


@pytest.mark.full
def test_five_sleeps_with_writes_between_lose_nothing(host, subject):
    tokens = set()
    for number in range(5):
        state = subject.write(number)
        assert state["memory"] == state["disk"] == [str(n) for n in range(number + 1)]
        assert state["generation"] == number + 1
        tokens.add(state["token"])
        stored = subject.sleep().memory_bytes
    subject.sh("sync; echo 3 > /proc/sys/vm/drop_caches")
    assert subject.facts() == [str(n) for n in range(5)]
    assert len(tokens) == 5
    assert stored < 256 * 2**20 / 100
    assert host.leftovers() == set()


@pytest.mark.parametrize(
    "busy",
    ["/burn", *(pytest.param(path, marks=pytest.mark.full) for path in ("/hold", "/linger"))],
)
def test_an_agent_sleeps_by_itself_when_idle_and_not_while_busy(agents, busy):
    napper = agents("demo/napper")
    state = napper.ask(busy, 6)  # This keeps it busy for three times its `idle_after`.
    eventually(lambda: napper.events("sleep"), 90)
    (slept,) = napper.events("sleep")
    busy_until = state["time"] + (0 if busy == "/linger" else 5)
    assert (slept.actor, napper.info.state, napper.info.pid) == ("scheduler", "asleep", None)
    assert slept.at > busy_until + 1


@pytest.mark.full
def test_the_clock_is_within_a_second_after_a_minute_asleep(host, agents):
    sleeper = agents("demo/sleeper")
    sleeper.ask()
    sleeper.sleep()
    time.sleep(60)
    assert sleeper.info.state == "asleep"
    readings = [map(float, line.split()) for line in host.python(TIMED_REQUESTS).splitlines()]
    assert len(readings) == 2
    for before, guest, after in readings:
        assert before - 1 < guest < after + 1


def test_killing_or_restarting_the_scheduler_stops_no_vm(host, subject):
    subject.write("before")
    running = subject.info
    host.sh(f"systemctl kill --kill-whom=main -s KILL {SCHEDULER}")
    host.client.close()
    subject.write("after a kill")
    host.restart_scheduler()
    subject.write("after a restart")
    assert (subject.info.pid, subject.info.generation) == (running.pid, running.generation)
    subject.sleep()
    assert subject.facts() == ["before", "after a kill", "after a restart"]


@pytest.mark.full
def test_a_herd_and_requests_during_sleeps_are_all_answered(host, agents):
    crowd = [agents(f"demo/crowd/{n}") for n in range(1, 4)]

    def use(agent):
        with host.connect() as client:
            agent.ask("/write", "a", client)
            client.call(control.SLEEP, control.Target(instance=agent.name))
            agent.ask("/write", "b", client)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(use, [*crowd, crowd[0]]))
    assert [sorted(agent.facts()) for agent in crowd] == [[*"aabb"], *[["a", "b"]] * 2]
