"""`demo/chat` is the FastAPI agent of examples/chat."""

import shutil

from tests.support.command import CHECKOUT


def declare(lab, fleet, stack):
    no_caches = shutil.ignore_patterns("__pycache__")
    source, copy = CHECKOUT / "examples/chat", lab.directory / "chat"
    shutil.copytree(source, copy, ignore=no_caches, dirs_exist_ok=True)
    fleet["images"]["chat"] = {
        "debian": {"pip": "./chat/requirements.txt", "copy": {"./chat": "/app"}},
        "command": ["uvicorn", "--app-dir=/app", "--host=0.0.0.0", "--port=8080", "main:app"],
    }
    agent = {"image": "chat", "per_user": {"max": 10}, "suspend": "manual"}
    fleet["tenants"]["demo"]["agents"]["chat"] = agent
