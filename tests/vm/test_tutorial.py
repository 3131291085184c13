"""The tutorial's commands, with a lab host for its server and a mock for its model."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from tests.support import command, lab_services, releases

pytestmark = pytest.mark.full

MODEL_PORT = 9102


def test_the_tutorial_leads_from_an_empty_folder_to_a_promoted_canary(site, tmp_path):
    lab = site.bare()
    page = (command.CHECKOUT / "docs/tutorial.md").read_text()
    page = page.replace("https://llm.example", f"http://127.0.0.1:{MODEL_PORT}")
    start, write, apply, canary, promote = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    env = {"CLONE": str(command.CHECKOUT), "MODEL_KEY": "planted-model-key"}
    env["PATH"] = f"{Path(lab.program).parent}:{os.environ['PATH']}"

    def run(block):
        options = {"cwd": tmp_path, "env": env, "timeout": 1800}
        return command.fleetspec("-ec", block, program="bash", **options).stdout

    run(start)
    run("fleetspec validate")
    run(write)
    own = yaml.safe_load(lab.fleet_file.read_text())
    hosts = {key: own[key] for key in ("firecracker", "ssh", "hosts")}
    (tmp_path / "hosts.yaml").write_text(yaml.safe_dump(hosts))
    (tmp_path / ".lab").symlink_to(lab.directory / ".lab")
    with releases.model() as url, lab_services.forwarded(lab, MODEL_PORT, url):
        said = run(apply)
        assert "unproven" not in said
        assert said.count("You are a helpful assistant.") == 2
        assert re.search(r'\dZ INFO: .*"POST /chat HTTP/1.1" 200', said)
        said = run(canary)
        assert "You are a terse assistant." in said
        assert re.search(r"demo/chat +canary +1 +0 +1 +0 ", said)
        history = json.loads(run(promote).splitlines()[-1])
    assert [each["content"] for each in history] == ["Hello", "You are a helpful assistant. "]
    assert run("fleetspec agent exec demo/chat/bob -- grep -c terse /app/main.py") == "1\n"

    run("echo 'raise SystemExit(\"planted mistake\")' >> next/main.py")
    refused = run("fleetspec apply --yes 2>&1 || echo refused")
    assert "planted mistake" in refused and refused.endswith("refused\n")
    assert len(json.loads(run("fleetspec agent call demo/chat/qa /history"))) == 4
