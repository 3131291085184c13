"""Every deploy in order, for the stock command: `pyinfra @fleetspec/FLEET deploys/host.py`."""

from pathlib import Path

from pyinfra import local

from fleetspec.engine.runner import DEPLOYS

for name in DEPLOYS:
    local.include(str(Path(__file__).resolve().with_name(f"{name}.py")))
