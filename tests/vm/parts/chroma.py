"""An agent that keeps its vectors in Chroma, with Chroma's own client."""

from tests.support import frameworks, lab_stores
from tests.support.stores import OPERATOR_PASSWORD


def declare(lab, fleet, stack):
    lab_stores.keep_on_host(lab)
    fleet["images"]["librarian"] = lab.copy_agent("librarian", "libstdc++6")  # for NumPy
    frameworks.copy_for_guest("chroma", lab.directory / "librarian/packages")
    server = f"operator:{OPERATOR_PASSWORD}@{lab_stores.ADDRESS}:{lab_stores.CHROMA}"
    url = f"https://{server}?sslrootcert={lab_stores.install_authority(lab)}"
    (lab.directory / "secrets/chroma").write_text(url)
    fleet.setdefault("consistency_groups", {})["library"] = {
        "memory": "vm",
        "vector_index": {"type": "chroma", "url": {"file": "secrets/chroma"}},
        "prompts": "none",
        "tools": "none",
        "models": {"embedding": {"name": "letters", "dimensions": 4}},
    }
    fleet["tenants"]["demo"]["agents"]["librarian"] = {
        "image": "librarian",
        "count": 1,
        "memory": "512MiB",
        "suspend": "manual",
        "consistency_group": "library",
    }
