"""Six hosts in three groups: waves, failures, locks and interruptions."""

import re
import signal
import socket

import pytest

from fleetspec.contract import layout
from tests.container.harness import (
    CANARY,
    ONLY_CANARY,
    SCHEDULER,
    apply,
    applying,
    assert_settled,
    footprint,
    has,
    kill_at,
    main_pid,
    on_host,
    other_version,
    relay_to_canary,
    release,
    reroute,
    revise,
)
from tests.support import command
from tests.support.waiting import eventually, fails


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def stage(lab, group, **settings):
    with lab.edit() as fleet:
        next(each for each in fleet["rollout"] if each["group"] == group).update(settings)


def guard_is_done(lab):
    return lab.ssh(CANARY, "systemctl is-active fleetspec-revert", check=False).returncode != 0


@pytest.mark.full
def test_waves_go_by_group_and_batch_and_hosts_in_a_wave_go_together(lab):
    revise(lab)
    said = apply(lab).stdout
    assert "Waves: [lab-1] -> [lab-2] -> [lab-3] -> [lab-4, lab-5, lab-6]" in said
    events = re.findall(r"(?m)^lab-(\d)  (upload|done) ", said)
    assert events[:6] == [(host, step) for host in "123" for step in ("upload", "done")]
    assert [step for _, step in events[6:]] == ["upload"] * 3 + ["done"] * 3
    assert said.count("skipped: this host boots no guests") == 6
    assert "Summary: 6 changed" in said
    assert lab.run("verify").stdout.endswith("48 passed, 0 failed, 12 skipped\n")


def test_a_broken_canary_goes_back_and_leaves_the_other_groups_untouched(settled, tmp_path):
    lab = settled
    good, others = release(lab), {host: footprint(lab, host) for host in lab.hosts[1:]}
    broken = other_version(tmp_path, "raise SystemExit('this version is broken')")
    with lab.restoring_fleet():
        said = fails(lab, "apply", "--yes", env=broken)
    assert re.search(r"failed: lab-1: the scheduler did not start.*this version is broken", said)
    assert "back on its previous release" in said
    assert "not attempted: lab-2, lab-3, lab-4, lab-5, lab-6" in said
    assert {host: footprint(lab, host) for host in others} == others
    assert release(lab) == good
    assert_settled(lab, *ONLY_CANARY)


@pytest.mark.full
def test_failures_count_over_the_group_and_each_kind_is_reported_apart(lab, closed_port):
    mark = revise(lab)
    stage(lab, "us", batch=1, max_failures=1)
    reroute(lab, "lab-4", closed_port)
    releases = "/etc/fleetspec/releases"
    with on_host(lab, "lab-5", f"mount --bind -o ro {releases} {releases}", f"umount {releases}"):
        said = fails(lab, "apply", "--yes")
    assert "changed: lab-1, lab-2, lab-3\n" in said
    assert "unreachable: lab-4: cannot reach 127.0.0.1" in said
    assert re.search("failed: lab-5: .*Read-only file system", said)
    assert "not attempted: lab-6" in said
    assert not has(lab, "lab-6", mark)

    rerun = fails(lab, "apply", "--yes")
    assert "Summary: 2 changed, 3 unchanged, 1 unreachable" in rerun
    assert has(lab, "lab-6", mark)


@pytest.mark.full
def test_a_host_that_fails_in_the_soak_goes_back_and_stops_the_rollout(settled):
    lab = settled
    good, mark = release(lab), revise(lab)
    stage(lab, "canary", soak="3s")
    with applying(lab, until="Soaking") as process:
        process.send_signal(signal.SIGSTOP)
        crashed = main_pid(lab, SCHEDULER)
        lab.ssh(CANARY, f"kill -9 {crashed}")
        eventually(lambda: main_pid(lab, SCHEDULER) not in (0, crashed))
        process.send_signal(signal.SIGCONT)
        result = command.finish(process, check=False)
    assert result.returncode == 1
    assert "the scheduler died during the soak" in result.stderr
    assert release(lab) == good
    assert not has(lab, "lab-2", mark)


@pytest.mark.full
def test_ctrl_c_stops_the_rollout_and_a_rerun_cannot_skip_the_soak(lab):
    mark = revise(lab)
    stage(lab, "canary", soak="1h")
    for outcome in ("1 changed", "1 unchanged"):
        with applying(lab, until="Soaking") as process:
            process.send_signal(signal.SIGINT)
            result = command.finish(process, check=False)
        assert result.returncode == 130
        assert f"Summary: {outcome}, 5 not attempted" in result.stderr
    assert has(lab, CANARY, mark)
    assert not has(lab, "lab-2", mark)

    stage(lab, "canary", soak="1s")
    apply(lab, *ONLY_CANARY, "--group", "eu")
    assert has(lab, "lab-3", mark)


@pytest.mark.full
def test_of_two_applies_at_once_one_exits_4_naming_the_other(lab):
    revise(lab)
    stage(lab, "canary", soak="1h")
    both = [lab.start("apply", "--yes") for _ in range(2)]
    try:
        eventually(lambda: any(process.poll() is not None for process in both), 60)
        loser, winner = sorted(both, key=lambda process: process.returncode is None)
        said = command.finish(loser, check=False).stderr
        assert loser.returncode == 4
        assert re.search(rf"locked by \S+@\S+ \(process {winner.pid}\) since 20\d\d-", said)
        assert any("Soaking" in line for line in winner.stdout)
        assert "an apply is under way" in lab.run("plan").stdout
    finally:
        for process in both:
            if process.poll() is None:
                process.kill()
                command.finish(process, check=False)
    # The lock has gone with its holder.
    stage(lab, "canary", soak="0s")
    apply(lab, *ONLY_CANARY)


@pytest.mark.full
def test_an_apply_that_has_lost_a_lock_leaves_that_host_alone(lab):
    mark = revise(lab)
    stage(lab, "canary", soak="3s")
    with applying(lab, until="Soaking") as process:
        process.send_signal(signal.SIGSTOP)
        # Whoever takes the lock next writes their own token.
        lab.ssh("lab-2", f"echo another > {layout.APPLY_LOCK}")
        process.send_signal(signal.SIGCONT)
        result = command.finish(process, check=False)
    assert "failed: lab-2: this apply has lost its lock" in result.stderr
    assert not has(lab, "lab-2", mark)


@pytest.mark.full
@pytest.mark.parametrize("at", ["artifacts", "upload", "switch", "scheduler", "gate"])
def test_an_apply_killed_at_any_stage_leaves_old_or_new_and_the_next_finishes(lab, at, tmp_path):
    mark = revise(lab)
    upgraded = other_version(tmp_path, f"# {mark}")
    kill_at(lab, at, *ONLY_CANARY, env=upgraded)
    eventually(lambda: guard_is_done(lab))
    left = lab.json("plan", *ONLY_CANARY, env=upgraded)["hosts"][CANARY]
    assert (left["drift"], left["unconfirmed"]) == ([], False)
    assert not any("did not list" in warning for warning in left["warnings"])
    apply(lab, *ONLY_CANARY, env=upgraded)
    assert has(lab, CANARY, mark)


@pytest.mark.full
def test_a_change_that_no_new_connection_confirms_is_reverted(settled):
    lab = settled
    good = release(lab)
    with lab.restoring_fleet():
        revise(lab)
        with relay_to_canary(lab):
            said = fails(lab, "apply", "--yes", *ONLY_CANARY)
    assert "a new SSH connection failed" in said
    assert release(lab) == good
    assert_settled(lab, *ONLY_CANARY)


@pytest.mark.parametrize("fate", ["killed", pytest.param("cut off", marks=pytest.mark.full)])
def test_the_host_reverts_by_itself_when_the_operator_is_lost_after_the_switch(
    settled, fate, tmp_path
):
    lab = settled
    impatient = other_version(tmp_path, "PATIENCE = 8", "engine/scripts.py")
    env = impatient if fate == "cut off" else None
    good = release(lab)
    with lab.restoring_fleet():
        mark = revise(lab)
        with relay_to_canary(lab, hold=True) as relay:
            with applying(lab, *ONLY_CANARY, until="  gate ", env=env):
                assert relay.turned_away.wait(30)
                assert has(lab, CANARY, mark)
                if fate == "cut off":
                    relay.freeze()
            eventually(lambda: release(lab) == good)
            eventually(lambda: guard_is_done(lab))
    assert "1 unchanged" in apply(lab, *ONLY_CANARY).stdout
