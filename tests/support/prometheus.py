"""promtool, and the example alert rules."""

import re
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
RULES = ROOT / "monitoring/alerts.yml"


def promtool(*args, input=None):
    done = subprocess.run(["promtool", *args], input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def names_in(text):
    return set(re.findall(r"\b(?:fleetspec|process)_\w+", text))


def exported(page):
    """Also the metrics that have no sample yet."""
    names = set()
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", page, re.MULTILINE):
        names |= {name, f"{name}_bucket"} if kind == "histogram" else {name}
    return names


def rules():
    return YAML(typ="safe").load(RULES)["groups"][0]["rules"]
