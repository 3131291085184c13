"""`apply` against Ansible with Mitogen and rsync, on container hosts.

Run it with `make bench NAME=apply`. Its last line is JSON; docs/performance.md has the method.

The agents are in 200 included files, each with a tenant. Ansible is timed once, on a sample of the
agents, with fleetspec's templates, no fact gathering and one command for all directories; the
speed-ups compare it with fleetspec on a fleet of that size. `render` is a median of three runs, and
the rest are medians of five. `growth` compares 10,000 agents on 200 hosts with 1,000 on 20, and
start-up time flatters it. SSH commands are counted in the host's sudo log. Containers run no probe
VM. For the delayed figure, a relay holds each host's SSH traffic for 25 ms in each direction.
"""

import argparse
import contextlib
import json
import os
import secrets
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
from tests.support.relay import Relay
from tests.support.sessions import ssh_commands_of
from tests.support.specs import write

HOST = "lab-1"
RSYNC_TARGET = "/srv/by-rsync"
RUNS = 5
FILES = 200
DELAY = 0.025  # in each direction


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
    """Spread the agents over up to FILES included files."""
    shutil.rmtree(lab.directory / "teams", ignore_errors=True)
    names = list(agents(count))
    for number in range(min(FILES, count)):
        key = lab.directory / f"secrets/team-{number}"
        if not key.exists():
            key.write_text(secrets.token_hex(32))
        lines = ["tenants:", f"  team-{number}:", f"    key: {{file: ../secrets/{key.name}}}"]
        lines += ["    agents:"]
        for name in names[number::FILES]:
            lines += [f"      {name}:", "        image: notes", f"        env: {{NAME: {name}}}"]
        write(lab.directory, "\n".join(lines) + "\n", f"teams/{number}.yaml")
    with lab.edit() as fleet:
        fleet.pop("tenants", None)
        fleet.update(include=["./teams"], storage={"overcommit": 1000})


def against_rsync(lab, work, count, runs):
    def apply():
        lab.run("apply", "--yes")

    def start_from_one_agent():
        declare(lab, 1)
        apply()
        declare(lab, count)

    figures = {"apply_first_s": median(apply, start_from_one_agent, runs)}
    figures["apply_noop_s"] = median(apply, runs=runs)
    figures["ssh_commands_noop"] = ssh_commands_of(lab, HOST, apply)
    lab.run("render", "--out", work / "rendered")
    tree = work / "rendered" / HOST / "agents"
    figures["files"] = sum(path.is_file() for path in tree.rglob("*"))

    def rsync():
        shell = f"ssh -F {lab.ssh_config}"
        source, target = f"{tree}/", f"{HOST}:{RSYNC_TARGET}"
        subprocess.run(["rsync", "-a", "--delete", "-e", shell, source, target], check=True)

    figures["rsync_first_s"] = median(rsync, lambda: lab.ssh(HOST, f"rm -rf {RSYNC_TARGET}"), runs)
    figures["rsync_noop_s"] = median(rsync, runs=runs)
    report(f"{count} agents", figures)
    return figures


def one_host(work, size):
    with Lab.running(work / "one", kind="container") as lab:
        lab.ssh(HOST, "apt-get -q update && apt-get -qy install rsync")
        figures = against_rsync(lab, work, size.agents, size.runs)
        sample = against_rsync(lab, work, size.sample, size.runs)
        ansible = Ansible(work / "ansible", lab, HOST, work / "rendered" / HOST / "agents")
        sample["ansible_first_s"] = seconds(lambda: ansible.play(expect_changes=True))
        sample["ansible_noop_s"] = seconds(lambda: ansible.play(expect_changes=False))
        lab.ssh(HOST, f"diff -r {ansible.TARGET} /etc/fleetspec/current/agents")
    return figures | {f"sample_{key}": value for key, value in sample.items()}


def many_hosts(work, size):
    with (
        Lab.running(work / "many", kind="container", hosts=size.hosts) as lab,
        contextlib.ExitStack() as relays,
    ):

        def noops(prefix):
            return {
                f"{prefix}_{name}_s": median(lambda a=a: lab.run("apply", *a), runs=size.runs)
                for name, a in (("one_host", ["--limit", HOST]), ("all_hosts", []))
            }

        declare(lab, size.agents)
        lab.run("apply", "--yes")
        figures = noops("noop")
        with lab.edit() as fleet:
            for host in fleet["hosts"].values():
                relay = relays.enter_context(Relay(host["address"], connections=-1, delay=DELAY))
                host.update(address="127.0.0.1", ssh={"port": relay.port})
        return figures | noops("delayed_noop")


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
    parser.add_argument("--agents", type=int, default=10_000)
    parser.add_argument("--sample", type=int, default=1000, help="agents for Ansible")
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--hosts", type=int, default=20)
    size = parser.parse_args()
    os.environ.pop("FLEETSPEC_TEST_LAB", None)
    with tempfile.TemporaryDirectory(prefix="fleetspec-bench-") as directory:
        work = Path(directory)
        measured = {"agents": size.agents, "sample": size.sample, "hosts": size.hosts}
        measured |= one_host(work, size) | many_hosts(work, size)
        measured["render_s"] = render_seconds(work, size.agents // 10, size.hosts)
        measured["render_tenfold_s"] = render_seconds(work, size.agents, 10 * size.hosts)
    ratios = {
        "speedup_first": measured["sample_ansible_first_s"] / measured["sample_apply_first_s"],
        "speedup_noop": measured["sample_ansible_noop_s"] / measured["sample_apply_noop_s"],
        "growth": measured["render_tenfold_s"] / measured["render_s"],
        "first_over_rsync": measured["apply_first_s"] / measured["rsync_first_s"],
        "noop_over_rsync": measured["apply_noop_s"] / measured["rsync_noop_s"],
        "noop_all_hosts_over_one": measured["noop_all_hosts_s"] / measured["noop_one_host_s"],
        "noop_all_hosts_over_one_delayed": measured["delayed_noop_all_hosts_s"]
        / measured["delayed_noop_one_host_s"],
    }
    print(json.dumps(rounded(ratios | measured)))


if __name__ == "__main__":
    main()
