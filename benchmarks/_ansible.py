"""The baseline: Ansible with Mitogen, rendering each agent's files from fleetspec's templates."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from fleetspec import spec
from fleetspec.contract import layout
from fleetspec.policy.compatibility import kvm_clock_stands_still
from fleetspec.policy.egress import FORBIDDEN
from fleetspec.resources import shipped

AGENT_TEMPLATE = "{{ item | to_json(indent=2) }}\n"


class Ansible:
    TARGET = "/srv/by-ansible"

    def __init__(self, directory, lab, host, tree):
        """`tree` is the `agents` directory that `render` wrote for the host."""
        self.directory = directory
        directory.mkdir()
        agents = [json.loads(path.read_text()) for path in sorted(tree.glob("*/*/agent.json"))]
        (directory / f"{layout.AGENT_FILE}.j2").write_text(AGENT_TEMPLATE)
        sources = {layout.AGENT_FILE: directory} | dict.fromkeys(
            (layout.JAILER_FILE, layout.VM_FILE, layout.NETWORK_FILE), shipped("templates")
        )
        # One command makes all the directories, which is kinder than a loop of `file` tasks.
        folders = [f"{self.TARGET}/{agent['tenant']}/{agent['name']}" for agent in agents]
        tasks = [{"command": {"argv": ["mkdir", "-p", *folders], "creates": folders[-1]}}]
        for name, source in sources.items():
            destination = f"{self.TARGET}/{{{{ item.tenant }}}}/{{{{ item.name }}}}/{name}"
            tasks.append(
                {
                    "template": {"src": f"{source}/{name}.j2", "dest": destination, "mode": "0644"},
                    "vars": {key: f"{{{{ item.{key} }}}}" for key in ("boot", "egress", "limits")},
                    "loop": "{{ agents }}",
                    "loop_control": {"label": "{{ item.name }}"},
                }
            )
        constants = {k: v for k, v in vars(layout).items() if k.isupper()}
        variables = {"agents": agents, "layout": constants, "forbidden": FORBIDDEN}
        variables["kvm_clock"] = kvm_clock_stands_still(
            spec.load(lab.directory).firecracker.version
        )
        play = {"hosts": "all", "gather_facts": False, "vars": variables, "tasks": tasks}
        (directory / "play.json").write_text(json.dumps([play]))
        (directory / "hosts").write_text(f"{host} ansible_python_interpreter=/usr/bin/python3\n")
        mitogen = Path(importlib.util.find_spec("ansible_mitogen").origin).parent
        (directory / "ansible.cfg").write_text(
            "[defaults]\n"
            "inventory = hosts\n"
            "strategy = mitogen_linear\n"
            f"strategy_plugins = {mitogen}/plugins/strategy\n"
            "deprecation_warnings = false\n"
            "[ssh_connection]\n"
            f"ssh_args = -F {lab.ssh_config}\n"
            "pipelining = true\n"
        )

    def play(self, *, expect_changes):
        result = subprocess.run(
            [Path(sys.executable).with_name("ansible-playbook"), "play.json"],
            cwd=self.directory,
            env={**os.environ, "ANSIBLE_HOME": str(self.directory), "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        said = result.stdout[-3000:] + result.stderr[-3000:]
        assert result.returncode == 0, said
        assert (re.search(r"changed=(\d+)", result.stdout)[1] != "0") == expect_changes, said
