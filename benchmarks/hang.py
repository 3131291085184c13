"""Two experiments that tell a fault of the emulator from one of the snapshot path.

Run it with `make bench NAME=hang`. Its last line is JSON; docs/performance.md has the method.
The second experiment can stall its host, so the host's power is cut afterwards.
"""

import argparse
import json
import tempfile
import threading
import time
from pathlib import Path

from fleetspec.contract import control
from fleetspec.errors import FleetspecError
from tests.support import lab_host, qmp
from tests.support.lab import Lab

ON_HOST = Path(__file__).with_name("on_host")
BUSY = (
    "(while :; do dd if=/dev/zero of=/data/busy bs=4k count=256 oflag=direct,dsync; "
    "echo >> /run/rounds; done) > /dev/null 2>&1 &"
)
STOPS_EACH_SECOND = 50
LOOK_SECONDS = 20


def compare_memory(host, agent, cycles):
    for name in ("installed.py", "comparing.py"):
        host.sh(f"cat > /run/{name}", input=(ON_HOST / name).read_text())
    host.sh("rm -f /run/compared.jsonl")
    with host.scheduler_with("ExecStart=\nExecStart=/usr/bin/python3 -ES /run/comparing.py"):
        for number in range(cycles):
            agent.write(number)
            agent.sleep()
        agent.facts()
    wakes = [json.loads(line) for line in host.sh("cat /run/compared.jsonl").splitlines()]
    return {
        "compared_wakes": len(wakes),
        "differing_pages": sum(len(wake["others"]) for wake in wakes),
        "differing_device_pages": sum(wake["devices"] for wake in wakes),
    }


def watch(host, agent, seconds, stops_each_second):
    """Return how long the busy guest made progress, and how that ended."""
    done, stops, generation = threading.Event(), [], agent.info.generation

    def disturb():
        with qmp.connected(host.lab, host.name) as send:
            while stops_each_second and not done.wait(1 / stops_each_second):
                send("stop")
                stops.append(send("cont"))

    def rounds():
        count = control.Exec(instance=agent.name, command=("wc", "-l", "/run/rounds"))
        return host.client.call(control.EXEC, count, timeout=60).stdout

    thread, began, failure = threading.Thread(target=disturb), time.monotonic(), None
    thread.start()
    try:
        last = rounds()
        while not failure and time.monotonic() - began < seconds:
            time.sleep(LOOK_SECONDS)
            if last == (last := rounds()):
                failure = "its writes stopped"
            elif agent.info.generation != generation:
                failure = "its VM ended"
    except FleetspecError as error:
        failure = str(error)
    finally:
        done.set()
        thread.join()
    return {"seconds": round(time.monotonic() - began), "stops": len(stops), "failure": failure}


def measure(lab, options):
    (lab.directory / "secrets/token").write_text(lab_host.TOKEN)
    with lab.edit() as fleet:
        fleet["images"] = {"subject": lab.copy_agent("subject")}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "120s"}}
        secrets = {"API_TOKEN": {"file": "secrets/token"}}
        agent = {"image": "subject", "suspend": "manual", "snapshots": "none", "secrets": secrets}
        fleet["tenants"]["demo"]["agents"] = {"subject": agent}
    lab.run("apply", "--yes", timeout=1800)
    host = lab_host.Host(lab)
    agent = host.agent("demo/subject")
    result = compare_memory(host, agent, options.cycles)
    print(json.dumps(result), flush=True)
    agent.call(control.WAKE, cold=True)  # From here on, no sleep's snapshot is involved.
    agent.sh(f"touch /run/rounds; {BUSY}")
    for name, rate in (("undisturbed", 0), ("disturbed", STOPS_EACH_SECOND)):
        result[name] = watch(host, agent, options.seconds, rate)
        print(name, result[name], flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, Lab.running(Path(work, "lab")) as whole:
        lab = whole.only(whole.hosts[0], reset=True)
        try:
            print(json.dumps(measure(lab, options)))
        finally:
            lab.cut_power(lab.hosts[0])


if __name__ == "__main__":
    main()
