"""`demo/assistant` is a FastAPI agent from a container image. Its spec has no safety key."""

from pathlib import Path

from fleetspec.images import cache, debian
from tests.support import lab_stores, oci

RESEARCH_PORT = 8100
_PACKAGES = ["python3-fastapi", "python3-uvicorn"]
_SOURCE = Path(__file__).parents[1] / "assistant/main.py"


def write_image(lab, version):
    """Saves the archive that a Dockerfile with these packages and one `COPY` would give."""

    def install(target):
        debian.install(
            target, suite="trixie", mirror=None, packages=_PACKAGES, doing="install FastAPI"
        )

    base = cache.entry("layers", "test-fastapi.tar", install).read_bytes()
    source = _SOURCE.read_text().replace("VERSION = 1", f"VERSION = {version}")
    code = oci.tar_of(oci.directory("app"), oci.entry("app/main.py", source.encode()))
    command = ["python3", "-m", "uvicorn", "main:app", "--host", "0.0.0.0", "--port", "8080"]
    settings = {"WorkingDir": "/app", "Env": ["PATH=/usr/bin"], "Cmd": command}
    archive = oci.archive_of(base, code, compression="zstd", **settings)
    (lab.directory / "assistant.tar").write_bytes(archive)


def declare(lab, fleet, stack):
    write_image(lab, version=1)
    (lab.directory / "secrets/api-key").write_text("planted-api-key-1")
    research = f"{lab_stores.ADDRESS}:{RESEARCH_PORT}"
    fleet["images"]["assistant"] = {"oci": "./assistant.tar"}
    fleet["tenants"]["demo"]["agents"]["assistant"] = {
        "image": "assistant",
        "per_user": {"max": 10},
        "env": {"RESEARCH_URL": f"http://{research}/"},
        "secrets": {"API_KEY": {"file": "secrets/api-key"}},
        "egress": [research],
    }
