"""The example workflow for GitHub Actions."""

import re

from ruamel.yaml import YAML

from tests.support.command import CHECKOUT


def test_the_workflow_needs_nothing_that_a_fork_lacks():
    text = (CHECKOUT / "inventories/github-review.yml.example").read_text()
    assert not re.findall(r"\$\{\{[^}]*\b(?:vars|secrets)\b", text)
    (variable,) = re.findall(r'pipx install "\$\{(\w+):\?', text)
    assert variable in YAML(typ="safe").load(text)["env"]
