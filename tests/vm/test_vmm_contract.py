"""Firecracker passes the checks that tests/sim/test_contract.py runs on the simulator's fake."""

from tests.support.command import CHECKOUT

# The scheduler must not restart meanwhile, since it would remove a jail that has no instance.
ON_HOST = """
import asyncio, os, shutil, sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
from benchmarks.on_host.installed import RELEASE
from fleetspec.contract import layout
from tests.sim import internals, vmm_contract

async def main():
    release = internals.release.load(RELEASE)
    root = Path(release.host.storage, "contract")
    try:
        storage = internals.Storage(str(root))
        vmm, artifacts = internals.Firecracker(storage), root.with_name("artifacts")
        rig = vmm_contract.Rig(vmm, release, artifacts, storage.scratch())
        print(*await vmm_contract.check(rig))
    finally:
        shutil.rmtree(root)

layout.SPARE_JAIL = "contract"  # The scheduler has a spare of its own.
os.umask(0o077)
asyncio.run(main())
"""
DIRECTORY = "/run/vmm-contract"
FILES = ("benchmarks/on_host/installed.py", "tests/sim/internals.py", "tests/sim/vmm_contract.py")


def test_firecracker_keeps_the_contract(host):
    try:
        for name in FILES:
            copy = f"mkdir -p $(dirname {DIRECTORY}/{name}) && cat > {DIRECTORY}/{name}"
            host.sh(copy, input=(CHECKOUT / name).read_text())
        assert "a_live_vm_is_adopted" in host.sh(f"python3 -IS - {DIRECTORY}", input=ON_HOST)
    finally:
        host.sh(f"rm -rf {DIRECTORY}")
