"""Where the files that ship beside the code are, in a wheel or in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """Find `deploys`, `policies`, `templates` or `requirements/host.txt`."""
    in_wheel = PACKAGE / "_data" / name
    return in_wheel if in_wheel.exists() else PACKAGE.parents[1] / name
