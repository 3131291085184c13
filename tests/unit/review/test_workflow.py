"""The example workflow for GitHub Actions."""

import re

from ruamel.yaml import YAML

from tests.support.command import CHECKOUT

WORKFLOW = CHECKOUT / "inventories/github-review.yml.example"


def test_the_workflow_needs_nothing_that_a_fork_lacks():
    text = WORKFLOW.read_text()
    assert not re.findall(r"\$\{\{[^}]*\b(?:vars|secrets)\b", text)
    (variable,) = set(re.findall(r'pipx install "\$\{(\w+):\?', text))
    assert variable in YAML(typ="safe").load(text)["env"]


def test_no_pull_request_builds_what_hosts_run_and_the_build_can_write_nothing():
    workflow = YAML(typ="safe").load(WORKFLOW.read_text())
    job = workflow["jobs"]["artifacts"]
    assert job["if"] == "github.event_name != 'pull_request'"
    assert set(workflow["on"]) == {"pull_request", "push", "workflow_dispatch"}
    assert job.get("permissions", workflow["permissions"]) == {"contents": "read"}
    *_, build, upload = job["steps"]
    assert build["run"] == f"fleetspec build --out {upload['with']['path']}"
