"""examples/chat with a heap and a file whose checksums are followed from outside its VM."""

import shutil

from tests.support.command import CHECKOUT
from tests.support.lab import AGENTS

# With less, the guest evicts the agent's own code, and its supervisor reports that it thrashes.
_SPARE_MIB = 24


def declare(lab, fleet):
    """Add the image, and return an agent with an instance for each user."""
    for source in (CHECKOUT / "examples/chat", AGENTS / "ballast"):
        no_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, lab.directory / "ballast", ignore=no_caches, dirs_exist_ok=True)
    fleet["images"]["ballast"] = {
        "debian": {"pip": "./ballast/requirements.txt", "copy": {"./ballast": "/app"}},
        "command": ["uvicorn", "--app-dir=/app", "--host=0.0.0.0", "--port=8080", "ballast:app"],
    }
    policies = fleet.setdefault("suspend_policies", {})
    policies["laden"] = {"idle_after": "6h", "wake_timeout": "120s"}
    return {
        "image": "ballast",
        "per_user": {"max": 10},
        "suspend": "laden",
        "snapshots": "none",
    }


class Laden:
    """One instance, and the checksums that it must show next."""

    def __init__(self, agent, heap_mib=2**20):
        """By default, the heap fills the guest's RAM."""
        self.agent, self._heap_mib = agent, heap_mib
        self.grow()

    def grow(self):
        self.expected = self.agent.ask(f"/grow?mib={self._heap_mib}&spare_mib={_SPARE_MIB}", "")
        assert self.expected["blocks"]

    def change(self, seed):
        """Wake it if it sleeps, and return `intact`, `corrupt` or `lost`."""
        answer, expected = self.agent.ask(f"/change?seed={seed}", ""), self.expected
        self.expected = answer["left"]
        if not answer["found"]["blocks"]:
            self.grow()
            return "lost"
        return "intact" if answer["found"] == expected else "corrupt"
