"""The example's two environments, from an Ansible inventory to a removed host."""

import json
import re
import secrets
import shutil
import socket

import pytest
import yaml

from fleetspec.inventory.scan import fingerprint
from tests.container import harness
from tests.support import command, operator_tools
from tests.support.lab import Lab
from tests.support.relay import Relay
from tests.support.specs import write

pytestmark = pytest.mark.full

SETTINGS = "/etc/systemd/journald.conf.d/size.conf"
HOSTS = {"staging": {"lab-1": "stage"}, "production": {"lab-2": "canary", "lab-3": "main"}}


class Shop:
    def __init__(self, lab, directory):
        self.lab, self.directory = lab, directory
        self.env = operator_tools.environment(directory)
        shutil.copytree(command.CHECKOUT / "inventories/environments", directory)
        lab_fleet = yaml.safe_load(lab.fleet_file.read_text())
        for name, groups in HOSTS.items():
            fleet = yaml.safe_load((directory / name / "fleet.yaml").read_text())
            del fleet["hosts"]
            fleet |= {"firecracker": lab_fleet["firecracker"], "storage": {"overcommit": 1000}}
            for stage in fleet.get("rollout", ()):
                stage.pop("soak", None)
            write(directory / name, yaml.safe_dump(fleet))
            (directory / name / ".lab").symlink_to(lab.directory / ".lab")
            for secret in ("key", "billing"):
                write(directory / name, secrets.token_hex(32), f"secrets/{secret}")
            lines = [
                f"[{g}]\n{h} ansible_host={lab.record.host(h).address}" for h, g in groups.items()
            ]
            key = lab.directory / lab_fleet["ssh"]["key"]
            lines += ["[all:vars]", "ansible_user=ops", f"ansible_private_key_file={key}"]
            write(directory, "\n".join([*lines, "fleetspec_kvm=false"]), f"{name}.ini")

    def run(self, fleet, *words, check=True, **env):
        options = {"cwd": self.directory, "env": self.env | env, "timeout": 900, "check": check}
        return command.fleetspec(*words, "-f", fleet, **options)

    def fails(self, fleet, *words):
        done = self.run(fleet, *words, check=False)
        assert done.returncode, done.stdout
        return done.stdout + done.stderr

    def edit(self, name, old, new):
        text = (self.directory / name).read_text()
        assert old in text
        write(self.directory, text.replace(old, new), name)

    def image_of(self, host):
        agent = "/etc/fleetspec/current/agents/shop/assistant/agent.json"
        image = json.loads(self.lab.ssh(host, f"cat {agent}").stdout)["boot"]["image"]
        return self.lab.ssh(
            host, f"sha256sum < /var/lib/fleetspec/artifacts/{image}/*.squashfs"
        ).stdout


@pytest.fixture
def shop(tmp_path):
    with (
        harness.alone_with_the_labs(),
        Lab.new(tmp_path / "lab", kind="container", hosts=3) as lab,
    ):
        yield Shop(lab, tmp_path / "shop")


def test_an_ops_teams_day(shop):
    import_and_scan(shop)
    apply_with_deploys(shop)
    close_the_other_ports(shop)
    promote_a_change(shop)
    stop_at_a_failing_deploy(shop)
    remove_a_host(shop)


def import_and_scan(shop):
    for name in HOSTS:
        shop.run(name, "import", "--ansible", f"{name}.ini")
    shown = fingerprint(shop.lab.record.host("lab-1").host_key)
    assert shown in shop.lab.ssh("lab-1", "ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key").stdout
    assert shown in shop.fails("staging", "host", "scan")
    assert "no --fingerprint" in shop.fails("staging", "host", "scan", "--fingerprint", "SHA256:x")
    assert "host_key" not in (shop.directory / "staging/hosts.yaml").read_text()
    shop.run("staging", "host", "scan", "--fingerprint", shown)
    shop.run("production", "host", "scan", "--yes")
    assert "unchanged" in shop.run("staging", "import", "--ansible", "staging.ini").stdout
    # Ansible logs in with what `inventory` prints, and checks the pinned key.
    script = f'#!/bin/sh\nexec {command.PROGRAM} inventory -f staging "$@"\n'
    (write(shop.directory, script, "inventory") / "inventory").chmod(0o755)
    line = "ansible -i inventory stage --ssh-extra-args=-oControlPath=none -m raw -a hostname"
    said = command.fleetspec("-c", line, program="sh", cwd=shop.directory, env=shop.env).stdout
    assert "lab-1 | CHANGED" in said


def apply_with_deploys(shop):
    before = harness.footprint(shop.lab)
    said = shop.run("staging", "plan", "--diff").stdout
    assert "deploy ../common/deploys/tune.py:8: bound the journal" in said
    assert "+SystemMaxUse=1G" in said and "deploy firewall" in said
    assert harness.footprint(shop.lab) == before
    done = shop.run("staging", "apply", "--yes", "--json", "-v")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    stages = [event["stage"] for event in events if event["event"] == "step"]
    assert (
        stages[0] == "deploy" and "deploy" in stages[stages.index("switch") : stages.index("gate")]
    )
    assert (events[0]["event"], events[-1]["outcomes"]) == ("plan", {"lab-1": "changed"})
    assert "+ lab-1: fleetspec-release switch" in done.stderr
    shop.run("staging", "plan", "--check")
    assert (
        "passed   ../common/checks/test_tuning.py::test_the" in shop.run("staging", "verify").stdout
    )

    shop.lab.ssh("lab-1", f"echo edited > {SETTINGS}")
    said = shop.run("staging", "plan", "--diff").stdout
    assert "drift: its deploys have work" in said and "-edited" in said
    assert "failed   ../common/checks/test_tuning.py" in shop.fails("staging", "verify")
    shop.run("staging", "apply", "--yes")
    shop.run("staging", "plan", "--check")


def close_the_other_ports(shop):
    lab, address = shop.lab, shop.lab.record.host("lab-1").address

    def is_open():
        with socket.socket() as probe:
            probe.settimeout(2)
            return probe.connect_ex((address, 9100)) == 0

    lab.ssh("lab-1", "systemd-run socat TCP-LISTEN:9100,fork EXEC:true")
    assert not is_open()
    lab.ssh("lab-1", "nft flush ruleset")
    assert is_open() and "deploy firewall: open only 22" in shop.run("staging", "plan").stdout
    shop.run("staging", "apply", "--yes")
    lab.ssh("lab-1", "systemctl restart nftables")
    assert not is_open()

    # New rules after which no new connection succeeds are undone.
    hosts = (shop.directory / "staging/hosts.yaml").read_text()
    write(shop.directory, "deploys: {data: {firewall_tcp_ports: 9100}}", "staging/ports.yaml")
    with Relay(address, connections=1) as relay:
        shop.edit("staging/hosts.yaml", address, "127.0.0.1")
        shop.edit("staging/hosts.yaml", "user: ops", f"port: {relay.port}, user: ops")
        assert "the new rules were undone" in shop.fails("staging", "apply", "--yes")
    assert not is_open()
    write(shop.directory, hosts, "staging/hosts.yaml")
    shop.run("staging", "apply", "--yes")
    assert is_open()


def promote_a_change(shop):
    assert "has not been promoted" in shop.fails("production", "apply", "--yes")
    shop.run("production", "promote")
    shop.run("production", "apply", "--yes")
    first = shop.image_of("lab-1")
    assert shop.image_of("lab-2") == first

    shop.edit("common/assistant/index.html", "Hello", "Welcome")
    shop.run("production", "plan", "--check")
    shop.run("staging", "lock")
    assert "apply shop-staging first" in shop.fails("production", "promote")
    said = shop.run("staging", "plan", "--diff").stdout
    assert re.search(r'-\s+"image": "image-\w+",\n +\+\s+"image": "image-', said)
    shop.run("staging", "apply", "--yes")
    assert (
        "fleet.lock: image/assistant"
        in shop.run("production", "diff", "--against", "staging").stdout
    )
    assert shop.image_of("lab-1")[:64] in shop.run("production", "promote", "assistant").stdout

    # Another operator's machine has neither the source nor the build.
    shutil.move(shop.directory / "common/assistant/index.html", shop.directory / "moved")
    cold = {"XDG_CACHE_HOME": str(shop.directory / "cache")}
    said = shop.run("production", "apply", "--yes", "--limit", "*-2", **cold).stdout
    shutil.move(shop.directory / "moved", shop.directory / "common/assistant/index.html")
    assert "Fetching the image" in said and "Building" not in said
    assert shop.image_of("lab-2") == shop.image_of("lab-1") != first == shop.image_of("lab-3")
    shop.run("production", "apply", "--yes")


def stop_at_a_failing_deploy(shop):
    code = "from pyinfra.operations import server\nserver.shell(commands='echo no >&2; false')"
    write(shop.directory, code, "production/broken.py")
    fleet = (shop.directory / "production/fleet.yaml").read_text()
    shop.edit("production/fleet.yaml", "canary: {}", "canary: {deploys: {after: [broken.py]}}")
    shop.edit("production/fleet.yaml", "users: 5000", "users: 6000")
    releases = [harness.release(shop.lab, host) for host in HOSTS["production"]]
    said = shop.fails("production", "apply", "--yes")
    assert "deploy broken.py:2: server.shell failed: no" in said and "not attempted: lab-3" in said
    assert [harness.release(shop.lab, host) for host in HOSTS["production"]] == releases
    write(shop.directory, fleet, "production/fleet.yaml")


def remove_a_host(shop):
    lab, remove = shop.lab, ("production", "host", "remove", "lab-3", "--yes")
    assert "state: draining" in shop.fails(*remove)
    shop.edit("production/hosts.yaml", "  lab-3:\n", "  lab-3:\n    state: draining\n")
    shop.run("production", "apply", "--yes")
    planted = "/var/lib/fleetspec/instances/0123456789abcdef"
    with harness.on_host(lab, "lab-3", f"mkdir {planted}", f"rmdir {planted}"):
        assert "it holds agents' state" in shop.fails(*remove)
    shop.run(*remove)
    places = "/etc /var /run /usr /opt /srv /tmp /sys/fs/cgroup"
    left = f"find {places} -iname '*fleetspec*'; pgrep -af '[f]leetspec-'; nft list ruleset"
    left += "; systemctl list-units --all --no-legend 'fleet*'"
    assert lab.ssh("lab-3", left.replace("fleetspec*", "fleet[s]pec*")).stdout == ""
    shop.run("production", "apply", "--yes", "--limit", "lab-3")
