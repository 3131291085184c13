"""The fake `Vmm` passes the checks that tests/vm/test_vmm_contract.py runs on Firecracker."""

from tests.sim import internals, vmm_contract
from tests.sim.vmm import FakeVmm


def test_the_fake_keeps_the_contract(sim):
    async def check(_):
        storage = internals.Storage(str(sim.host.storage / "contract"))
        vmm, release = FakeVmm(sim.host.hardware, storage), internals.release.load(sim.host.current)
        rig = vmm_contract.Rig(vmm, release, sim.host.storage / "artifacts", storage.scratch())
        return await vmm_contract.check(rig)

    assert "a_live_vm_is_adopted" in sim.begin("the contract", check).result()
