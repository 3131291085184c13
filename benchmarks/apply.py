"""`apply` against Ansible with Mitogen and rsync, on container hosts.

Run it with `make bench NAME=apply`. Its last line is JSON; docs/performance.md has the method.

Ansible is timed once, with fleetspec's templates, no fact gathering and one command for all
directories. `render` is a median of three runs, and the rest are medians of five. `growth` compares
10,000 agents on 200 hosts with 1,000 on 20, and start-up time flatters it. SSH commands are counted
in the host's sudo log. Containers have no network delay and run no probe VM.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks._ansible import Ansible
from tests.support.command import fleetspec
from tests.support.lab import Lab
from tests.support.sessions import ssh_commands_of

HOST = "lab-1"
RSYNC_TARGET = "/srv/by-rsync"
RUNS = 5


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median(action, before=lambda: None, runs=RUNS):
    times = []
    for _ in range(runs):
        before()
        times.append(seconds(action))
    return statistics.median(times)


def agents(count):
    return {f"agent-{n:05}": {"image": "notes", "env": {"NUMBER": str(n)}} for n in range(count)}


def declare(lab, count):
    with lab.edit() as fleet:
        fleet["storage"] = {"overcommit": 1000}
        fleet["tenants"]["demo"]["agents"] = agents(count)


def one_host(work, count):
    with Lab.running(work / "one", kind="container") as lab:

        def apply():
            lab.run("apply", "--yes")

        def start_from_one_agent():
            declare(lab, 1)
            apply()
            declare(lab, count)

        lab.ssh(HOST, "apt-get -q update && apt-get -qy install rsync")
        declare(lab, 1)
        apply()
        commands_for_one = ssh_commands_of(lab, HOST, apply)
        figures = {"apply_first_s": median(apply, start_from_one_agent)}
        figures["apply_noop_s"] = median(apply)
        figures["ssh_commands_noop"] = ssh_commands_of(lab, HOST, apply)
        figures["ssh_commands_noop_one_agent"] = commands_for_one
        report("fleetspec", figures)

        lab.run("render", "--out", work / "rendered")
        tree = work / "rendered" / HOST / "agents"
        figures["files"] = sum(path.is_file() for path in tree.rglob("*"))

        def rsync():
            shell = f"ssh -F {lab.ssh_config}"
            source, target = f"{tree}/", f"{HOST}:{RSYNC_TARGET}"
            subprocess.run(["rsync", "-a", "--delete", "-e", shell, source, target], check=True)

        figures["rsync_first_s"] = median(rsync, lambda: lab.ssh(HOST, f"rm -rf {RSYNC_TARGET}"))
        figures["rsync_noop_s"] = median(rsync)

        ansible = Ansible(work / "ansible", lab, HOST, tree)
        figures["ansible_first_s"] = seconds(lambda: ansible.play(expect_changes=True))
        report("Ansible, first", {"seconds": figures["ansible_first_s"]})
        figures["ansible_noop_s"] = seconds(lambda: ansible.play(expect_changes=False))
        lab.ssh(HOST, f"diff -r {ansible.TARGET} /etc/fleetspec/current/agents")
    return figures


def many_hosts(work, count):
    with Lab.running(work / "many", kind="container", hosts=count) as lab:
        with lab.edit() as fleet:
            fleet["groups"] = {"first": {}}
            fleet["hosts"][HOST]["group"] = "first"
        declare(lab, 50 * count)
        lab.run("apply", "--yes")
        return {
            "noop_one_host_s": median(lambda: lab.run("apply", "--yes", "--group", "first")),
            "noop_all_hosts_s": median(lambda: lab.run("apply", "--yes")),
        }


def render_seconds(work, agent_count, host_count):
    lines = ["version: 1", "name: growth", 'firecracker: {version: "1.16.2"}', "hosts:"]
    for n in range(host_count):
        capacity = "{vcpus: 64, memory: 256GiB, disk: 4TiB}"
        lines += [f"  host-{n}:", f"    address: host-{n}.invalid", f"    capacity: {capacity}"]
    lines += ["images:", "  notes:", "    debian: {packages: [python3]}", "    command: [python3]"]
    lines += ["tenants:", "  demo:", "    key: {env: DEMO_KEY}", "    agents:"]
    for n, name in enumerate(agents(agent_count)):
        lines += [f"      {name}:", "        image: notes", f'        env: {{NUMBER: "{n}"}}']
    fleet, out = work / f"growth-{agent_count}", work / "growth-out"
    fleet.mkdir()
    (fleet / "fleet.yaml").write_text("\n".join(lines) + "\n")
    return median(
        lambda: fleetspec("render", "-f", fleet, "--out", out, timeout=600),
        lambda: shutil.rmtree(out, ignore_errors=True),
        runs=3,
    )


def report(subject, figures):
    print(f"{subject}: {json.dumps(rounded(figures))}", file=sys.stderr, flush=True)


def rounded(figures):
    return {key: round(value, 2) for key, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--hosts", type=int, default=20)
    size = parser.parse_args()
    os.environ.pop("FLEETSPEC_TEST_LAB", None)
    with tempfile.TemporaryDirectory(prefix="fleetspec-bench-") as directory:
        work = Path(directory)
        measured = {"agents": size.agents, "hosts": size.hosts}
        measured |= one_host(work, size.agents) | many_hosts(work, size.hosts)
        measured["render_s"] = render_seconds(work, size.agents, size.hosts)
        measured["render_tenfold_s"] = render_seconds(work, 10 * size.agents, 10 * size.hosts)
    ratios = {
        "speedup_first": measured["ansible_first_s"] / measured["apply_first_s"],
        "speedup_noop": measured["ansible_noop_s"] / measured["apply_noop_s"],
        "growth": measured["render_tenfold_s"] / measured["render_s"],
        "first_over_rsync": measured["apply_first_s"] / measured["rsync_first_s"],
        "noop_over_rsync": measured["apply_noop_s"] / measured["rsync_noop_s"],
        "noop_all_hosts_over_one": measured["noop_all_hosts_s"] / measured["noop_one_host_s"],
    }
    print(json.dumps(rounded(ratios | measured)))


if __name__ == "__main__":
    main()
