"""From source to a release, with an agent from a Dockerfile and one in Node."""

import contextlib
import re
import signal

import pytest

from fleetspec.contract import control, layout
from tests.support import command, releases
from tests.support.releases import FACTS
from tests.support.waiting import eventually, fails

pytestmark = [pytest.mark.full, pytest.mark.needs("built")]

KINDS = ("docker", "node")
both_kinds = pytest.mark.parametrize("kind", KINDS)


def add_image(lab, fleet, kind, version, broken=False):
    if kind == "node":
        image = releases.node_image(lab, version, broken)
    else:
        base = fleet["images"]["docker-1"]["build"]["args"]["BASE"]
        image = releases.boxed_image(lab, base, version, broken, start="warm")
    fleet["images"][f"{kind}-{version}"] = image
    return f"{kind}-{version}"


@contextlib.contextmanager
def agents_of(lab):
    with lab.edit() as fleet:
        yield fleet, fleet["tenants"]["demo"]["agents"]


def test_a_container_image_gets_what_docker_would_give_it(agents):
    """Its start script checks its process id, /etc/hosts and /run. It listens on port 8000."""
    ann = agents("demo/docker/ann")
    assert ann.ask(FACTS, "one") == {"version": 1, "facts": "one"}
    assert ann.events("bake") == []
    assert ann.sh("stat -c %U /run/store; ls /run/store").split() == ["app", "healthy", "lock"]
    assert "/srv/start" in ann.sh("cat /proc/1/cmdline")
    assert ann.sh("unshare --user --map-root-user id -u") == "0"
    ann.sleep()
    assert ann.ask(FACTS, "two")["facts"] == "one two"


def test_a_sandbox_works_and_a_worker_ends_with_its_main_process(agents):
    ann = agents("demo/node/ann")
    ann.ask(FACTS)
    assert ann.sh("bwrap --unshare-all --ro-bind / / --proc /proc sh -c 'echo $$'") == "2"
    worker = ann.sh("pgrep -x sleep")
    ann.sh("pkill -9 -f '^node server.js'")
    eventually(lambda: ann.info.crashes.restarts == 1 and ann.info.coherent, 120)
    assert len({worker, *ann.sh("pgrep -x sleep").split()}) == 2
    assert worker not in ann.sh("pgrep -x sleep").split()


@both_kinds
def test_an_image_that_exits_at_its_start_reaches_no_user(lab, host, agents, kind):
    ann = agents(f"demo/{kind}/ann")
    ann.ask(FACTS)
    before = (host.sh(f"readlink {layout.CURRENT}"), ann.info.pid)
    with lab.restoring_fleet():
        with agents_of(lab) as (fleet, declared):
            declared[kind]["image"] = add_image(lab, fleet, kind, 9, broken=True)
        said = fails(lab, "apply", "--yes")
    assert "image is broken" in said and "its configuration was not switched" in said
    assert (host.sh(f"readlink {layout.CURRENT}"), ann.info.pid) == before
    assert ann.events("restart") == []


def test_a_canary_is_promoted_or_taken_back_and_no_write_is_lost(site, lab, agents):
    site.discard()
    users = {(kind, key): agents(f"demo/{kind}/{key}") for kind in KINDS for key in ("qa", "ann")}

    def versions(fact):
        return {name: user.ask(FACTS, fact)["version"] for name, user in users.items()}

    versions("a")
    with agents_of(lab) as (fleet, declared):
        for kind in KINDS:
            declared[kind]["canary"] = {"image": add_image(lab, fleet, kind, 2), "keys": ["qa"]}
    assert "canary (1 key): new image" in lab.run("apply", "--yes", timeout=1800).stdout
    assert versions("b") == {(kind, key): 1 + (key == "qa") for kind, key in users}
    status = lab.run("status").stdout
    for kind in KINDS:
        for side in ("stable", "canary"):
            assert re.search(rf"demo/{kind} +{side} +\d +0 +[1-9] +0 \(0.0%\) +0 +\d+ms", status)

    promoted = users["node", "qa"].info.pid
    with agents_of(lab) as (_, declared):
        declared["node"]["image"] = declared["node"].pop("canary")["image"]
        del declared["docker"]["canary"]
    lab.run("apply", "--yes", timeout=1800)
    assert versions("c") == {(kind, key): 1 + (kind == "node") for kind, key in users}
    assert users["node", "qa"].info.pid == promoted
    for user in users.values():
        assert (user.ask(FACTS)["facts"], user.events("bake")) == ("a b c", [])
        # Restarts share one emulated CPU here, so an agent may outlast its grace period.
        assert all("its stop signal" in event.detail for event in user.events("restart"))


def test_a_rollout_stops_when_real_instances_fail_on_what_a_blank_one_passed(lab, host, agents):
    ann = agents("demo/docker/ann")
    ann.ask(FACTS, "kept")
    before = host.sh(f"readlink {layout.CURRENT}")
    with lab.restoring_fleet():
        with agents_of(lab) as (_, declared):
            declared["docker"]["env"] = {"STRICT": "1"}
            declared["docker"]["hooks"]["verify"] = [
                "sh",
                "-c",
                'test ! "$STRICT" -o ! -e /data/facts',
            ]
        said = fails(lab, "apply", "--yes")
    assert "demo/docker is failing since the change: 1 of 1 instances failed" in said
    assert host.sh(f"readlink {layout.CURRENT}") == before
    assert ann.ask(FACTS)["facts"] == "kept"


@both_kinds
def test_a_crash_loop_is_visible_in_one_step(lab, app, agents, kind):
    ann = agents(f"demo/{kind}/ann")
    ann.ask(FACTS)
    following = lab.start("agent", "logs", ann.name, "--follow", "--since", "1s")
    ann.sh("touch /data/crash")
    ann.call(control.EXEC, command=("killall", "httpd") if kind == "docker" else ("pkill", "node"))
    eventually(lambda: ann.info.crashes.looping, 120)
    assert "crash-looping" in app.ask(ann.name, FACTS, status=503)["message"]
    row = rf"{ann.name} +\d+, crash-looping +3 +0 +- +the \w+ agent was told to crash"
    assert re.search(row, lab.run("status").stdout)
    shown = lab.run("agent", "show", ann.name).stdout
    assert re.search(r"Exit status: +3\n.*\dZ the \w+ agent was told to crash", shown, re.DOTALL)
    assert "fleetspec_crash_looping_instances 1.0" in app.metrics()
    following.send_signal(signal.SIGINT)
    assert "Z the " in command.finish(following, check=False).stdout
    ann.sh("rm /data/crash")
    eventually(lambda: app.send(ann.name, FACTS).status == 200, 120)
    assert not ann.info.crashes.looping


def test_a_full_disk_and_a_killed_child_are_shown(lab, agents):
    ann = agents("demo/docker/ann")
    ann.ask(FACTS)
    ann.sh("tail /dev/zero; fallocate -l 1G /data/filler; cat /dev/zero > /data/more; true")
    crashes = None

    def is_reported():
        nonlocal crashes
        crashes = lab.json("agent", "show", ann.name)["crashes"]
        return crashes["disk_full"]

    eventually(is_reported, 60)
    assert (crashes["out_of_memory_kills"], crashes["restarts"]) == (1, 0)
    assert "its disk is full" in lab.run("status").stdout
