"""A tenant's approvers, with real SSH keys."""

import subprocess

TOKEN = "planted-approver-token-0123456789"


def ssh_key(path):
    """Gives its public half."""
    if not path.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()
