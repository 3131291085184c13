"""Agents that act through the gateway, with LangGraph in their image."""

import copy
import shutil
import subprocess

from tests.support import frameworks, lab_services

NEEDED_BY = {"test_actions.py", "test_cost.py"}


def declare(lab, fleet, stack):
    actor = lab_services.declare(lab, fleet)
    packages = lab.directory / "actor/packages"
    if not packages.exists():
        # Bytecode in place of the sources: an emulated guest would compile them for minutes.
        no_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(frameworks.packages("guest"), packages, ignore=no_caches)
        subprocess.run([frameworks.python(), "-m", "compileall", "-qb", packages], check=True)
        for source in packages.rglob("*.py"):
            source.unlink()
    fleet["risk_policies"]["careful"] = careful = copy.deepcopy(fleet["risk_policies"]["ask"])
    careful["tiers"]["high"] |= {
        "review": {"deny_paths": ["/app/**"]},
        "approval": {"by": "finance"},
    }
    fleet["tenants"]["demo"]["agents"].update(
        careful={**actor, "risk": "careful"},
        actor=actor,
        metered=actor,
        waiter={**actor, "suspend": "patient"},
        boxed={**actor, "risk": "sandbox"},
        asker={**actor, "risk": "ask"},
    )
