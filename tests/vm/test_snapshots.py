"""Sealed snapshots, checkpoints and restores."""

import json
import time
from datetime import UTC, datetime

import pytest

from fleetspec.client import RefusedError
from fleetspec.contract import control
from tests.support.lab_host import STORAGE, TOKEN
from tests.support.waiting import eventually, fails

pytestmark = pytest.mark.needs("subject")

# Flips one byte of each file in turn, with its modification time put back, and makes a call.
FLIP_EACH = """
import http.client, json, os, socket, sys

def flip(path):
    status = os.stat(path)
    with open(path, "r+b") as file:
        position = min(status.st_size // 2, 70000)
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)
        os.fsync(file.fileno())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

for path in sys.argv[3:]:
    flip(path)
    link = http.client.HTTPConnection("localhost")
    link.sock = socket.socket(socket.AF_UNIX)
    link.sock.connect("/run/fleetspec/control.sock")
    link.request("POST", "/v1/" + sys.argv[1], sys.argv[2])
    print(link.getresponse().read().decode())
    flip(path)
"""


def assert_each_flip_is_refused(host, call, request, paths):
    answers = host.python(FLIP_EACH, call.name, json.dumps(request), *paths).splitlines()
    for path, answer in zip(paths, answers, strict=True):
        assert json.loads(answer).get("code") == "damaged", (path, answer)
        assert path in answer


def own_files(agent, manifest):
    names = [*manifest["artifacts"], f"snapshots/{manifest['id']}/manifest.json", "key"]
    directory = agent.directory
    return [f"{directory}/{name}" for name in names]


def asleep_and_hashed(agent):
    agent.sleep()
    eventually(lambda: agent.manifest()["disk"]["digest"])
    return agent.manifest()


@pytest.mark.full
def test_one_flipped_byte_in_any_file_is_refused_by_name_before_load(host, subject):
    subject.write("kept")
    checkpoint = subject.manifest(subject.checkpoint().id)
    asleep = asleep_and_hashed(subject)
    disk = host.sh(f"ls {subject.directory}/disk-*")
    # In the order of their checking, so that each is hashed again only once.
    shared = [f"{STORAGE}/{name}" for name in asleep["template"]["digests"]]
    assert len(shared) == 7

    request = {"instance": subject.name}
    assert_each_flip_is_refused(
        host, control.WAKE, request, [*own_files(subject, asleep), *shared, disk]
    )
    assert "was not woken" in subject.info.problem
    assert_each_flip_is_refused(host, control.RESTORE, request, own_files(subject, checkpoint))
    assert (subject.info.state, subject.info.generation) == ("asleep", 1)
    assert subject.facts() == ["kept"]
    assert subject.info.problem is None


@pytest.mark.full
def test_memory_is_refused_over_a_disk_from_another_moment(lab, host, agents):
    strict = agents("demo/strict")
    strict.write("one")
    strict.sleep()
    assert strict.manifest()["disk"]["digest"]  # `verify_disk: always` does not wait to hash it
    disk = host.sh(f"ls {strict.directory}/disk-*")
    host.sh(f"cp --reflink {disk} {STORAGE}/older")
    strict.write("two")
    strict.sleep()
    host.sh(f"cp --reflink {disk} {STORAGE}/newer; cp --reflink {STORAGE}/older {disk}")
    assert "not the disk that this memory was saved with" in fails(
        lab, "agent", "call", strict.name
    )
    assert "not the disk" in fails(lab, "snapshot", "verify", strict.name)
    host.sh(f"cp --reflink {STORAGE}/newer {disk}; rm {STORAGE}/older {STORAGE}/newer")
    assert strict.facts() == ["one", "two"]


def test_what_is_saved_is_sealed_and_a_warm_template_has_no_identity(host, subject):
    state = subject.write("a-fact-to-find-7d1e")
    assert state["env"] == {"API_TOKEN": None, "MODE": "a", "FLEETSPEC_INSTANCE": None}
    assert (state["secret"], state["instance"]) == (TOKEN, subject.name)
    assert state["hooks"] == ["quiesce", "after_restore:start", "verify"]
    subject.checkpoint()
    subject.sleep()
    template = f"{STORAGE}/templates/{subject.manifest()['template']['id']}"
    grep = f"grep -rlF -e a-fact-to-find-7d1e -e {TOKEN}"
    found = host.sh(f"{grep} {subject.directory}/snapshots {subject.directory}/packs; true")
    assert found + host.sh(f"{grep} {template}/memory {template}/vmstate; true") == ""


def test_a_restore_goes_back_in_memory_and_on_disk_and_can_be_undone(lab, subject):
    subject.write("one")
    pid = subject.info.pid
    assert (
        "application-consistent"
        in lab.run("snapshot", "create", subject.name, "--name", "good").stdout
    )
    assert subject.write("two")["hooks"][-2:] == ["quiesce", "after_restore:resume"]
    assert subject.info.pid == pid

    (restored,) = lab.json("snapshot", "restore", subject.name, "good")
    state = subject.ask()
    assert state["memory"] == state["disk"] == ["one"]
    assert (state["generation"], state["hooks"][-2:]) == (2, ["after_restore:restore", "verify"])

    subject.call(control.RESTORE, snapshot=restored["undo"])
    assert subject.facts() == ["one", "two"]
    reasons = [s["reason"] for s in lab.json("snapshot", "list", subject.name)]
    assert reasons == ["asked", "before-restore", "before-restore"]
    shown = lab.run("snapshot", "show", subject.name, "good").stdout
    release = f"firecracker_version: {subject.host.call(control.STATUS).firecracker_version}"
    assert all(word in shown for word in ("tenant: demo", release, "cpu: "))
    assert "sound" in lab.run("snapshot", "verify", subject.name, "good").stdout
    with pytest.raises(RefusedError, match="already has a checkpoint good"):
        subject.checkpoint("good")
    with pytest.raises(RefusedError, match="cannot name a checkpoint"):
        subject.checkpoint("../x")

    (event, _) = lab.json(
        "audit", "--tenant", "demo", "--action", "restore", "--outcome", "ok", "--limit", "2"
    )
    assert (event["instance"], "@" in event["actor"], "to good" in event["detail"]) == (
        subject.name,
        True,
        True,
    )
    others = lab.json("audit", "--tenant", "other", "--action", "restore", "--since", "1h")
    assert subject.name not in [each["instance"] for each in others]
    assert subject.call(control.AUDIT, since=time.time() + 60) == []


@pytest.mark.full
def test_a_checkpoint_stores_only_the_disk_blocks_that_changed(host, subject):
    def new_blocks():
        return int(host.sh(f"stat -c %s {subject.directory}/packs/{subject.checkpoint().id}"))

    subject.sh("dd if=/dev/urandom of=/data/big bs=1M count=4 oflag=direct")
    assert new_blocks() > 4 * 2**20
    subject.write("small")
    assert new_blocks() < 2**20 / 4


@pytest.mark.full
def test_all_of_an_agents_instances_go_back_to_before_a_time(lab, host, agents):
    first, second, late = (agents(f"demo/crowd/{n}") for n in (1, 2, 3))
    for agent in (first, second):
        agent.write("clean")
        moment = agent.checkpoint().created + 0.01
        agent.write("poison")
    second.sleep()
    late.write("born later")
    before = (
        "snapshot",
        "restore",
        "demo/crowd",
        "--before",
        datetime.fromtimestamp(moment, UTC).isoformat(),
    )

    said = fails(lab, *before, "--dry-run")
    assert said.count("would go back") == 2
    assert first.facts() == ["clean", "poison"]
    assert "demo/crowd/3: it has no checkpoint before that time" in fails(lab, *before)
    assert second.info.state == "asleep"
    assert [a.facts() for a in (first, second, late)] == [["clean"], ["clean"], ["born later"]]


@pytest.mark.full
def test_checkpoints_and_drills_follow_the_policy_and_a_pin_outlasts_it(lab, agents):
    scheduled = agents("demo/scheduled")
    scheduled.write("one")
    scheduled.checkpoint("mine")
    eventually(lambda: scheduled.events("prune") and scheduled.events("drill"), 120)
    scheduled.sleep()

    def settled():
        kept = scheduled.checkpoints()
        return len(kept) == 2 and kept[-1].created > scheduled.info.since and kept

    eventually(settled, 60)
    kept = settled()
    assert [(c.name, c.reason) for c in kept] == [("mine", "asked"), (None, "scheduled")]
    assert [event.outcome for event in scheduled.events("drill")] == ["ok"]
    time.sleep(6)  # longer than `every`: an agent that has not run gets no more
    assert (settled(), scheduled.info.state) == (kept, "asleep")
    lab.run("snapshot", "pin", scheduled.name, "mine", "--remove")
    eventually(lambda: scheduled.checkpoints() == kept[1:])
    scheduled.call(control.RESTORE)
    assert scheduled.facts() == ["one"]


@pytest.mark.full
@pytest.mark.needs("notes")
def test_a_snapshot_never_restores_into_another_tenant(host, agents):
    ours, theirs = agents("demo/hardy"), agents("other/keeper")
    for agent in (ours, theirs):
        agent.ask("/", agent.name)
        agent.sleep()
    target = f"{theirs.directory}/snapshots/{theirs.manifest()['id']}"
    host.sh(
        f"cp {ours.directory}/snapshots/*/* {target}/; cp {ours.directory}/key {theirs.directory}/"
    )
    with pytest.raises(RefusedError, match="a key that this tenant does not have"):
        theirs.ask()
