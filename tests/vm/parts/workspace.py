"""Workspaces for coding agents, on an image like E2B's default one."""

from tests.support import approvers

MIRROR_ADDRESS, MIRROR_PORT = "10.77.6.2", 7801
KEY = "secrets/approver"
_USER = "useradd -m -s /bin/bash user && echo 'user ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/user"


def declare(lab, fleet, stack):
    packages = ["git", "ncurses-bin", "passwd", "python-is-python3", "python3-pip", "sudo"]
    fleet["images"]["base"] = {"debian": {"packages": packages, "run": [_USER]}}
    fleet["suspend_policies"]["doze"] = {"idle_after": "4s", "waiting_after": "4s"}
    demo = fleet["tenants"]["demo"]
    member = {"public_key": approvers.ssh_key(lab.directory / KEY)}
    demo.setdefault("approvers", {})["owners"] = {"members": {"lead": member}}
    fleet.setdefault("risk_policies", {})["coding"] = {
        "tiers": {
            "low": {},
            "medium": {"checkpoint": "vm"},
            "high": {"checkpoint": "vm", "review": {"deny_paths": ["/etc/**"]}},
            "critical": {"checkpoint": "vm", "approval": {"by": "owners"}},
        },
        "rules": [
            {"command": "git push *", "tier": "critical"},
            {"writes": "/root/.ssh/**", "tier": "critical"},
            {"command": "touch *", "tier": "high"},
            {"command": "rm *", "tier": "medium"},
            {"kind": "workspace", "tier": "low"},
        ],
    }
    base = {"image": "base", "port": "none", "on_demand": {"max": 20}, "suspend": "manual"}
    demo["agents"].update(
        base={**base, "egress": [f"{MIRROR_ADDRESS}:{MIRROR_PORT}"], "public_ports": [8000]},
        dozer={**base, "suspend": "doze"},
        guarded={**base, "suspend": "doze", "risk": "coding"},
    )
