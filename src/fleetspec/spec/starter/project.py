"""Works out an image for an existing project, from the files that it already has."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from fleetspec.contract.host import DEFAULT_PORT
from fleetspec.errors import UsageError
from fleetspec.spec import dependencies, dockerfile
from fleetspec.spec.images import DOCKERFILES
from fleetspec.spec.text import read_text

_PYTHON_MODULES = ("main", "app", "agent", "server", "api")
_PYTHON_PACKAGES = ("", "app/", "src/")
_NODE_SCRIPTS = ("server.js", "index.js", "app.js", "main.js", "index.mjs", "server.mjs")
_APPLICATION = re.compile(r"^(\w+)(?::[^=\n]+)? *= *(?:\w+\.)?(FastAPI|Starlette|Flask)\(", re.M)
_EVERY_ADDRESS = ("--host", "0.0.0.0", "--port", str(DEFAULT_PORT))


@dataclass(frozen=True)
class Guess:
    image: dict[str, object]
    agent: dict[str, object] = field(default_factory=dict)


def guess(project: Path, fleet: Path) -> Guess:
    """The paths in the result start at the fleet's directory."""
    if not project.is_dir():
        raise UsageError(f"--from: {project} is not a folder; name your project's")
    folder = os.path.relpath(project.resolve(), fleet.resolve())
    folder = folder if re.match(r"\.\.?(/|$)", folder) else f"./{folder}"
    for file in filter(Path.is_file, map(project.joinpath, DOCKERFILES)):
        exposed = dockerfile.parse(read_text(file), file, {}).exposed
        return Guess({"build": folder}, {"port": exposed[0]} if exposed else {})
    recipe: dict[str, object] = {}
    commands = [_from_procfile(project)]
    if (project / "requirements.txt").is_file():
        recipe["pip"] = f"{folder}/requirements.txt"
        commands.append(_python_command(project))
    package: dict[str, object] = {}
    if (project / "package.json").is_file():
        recipe["npm"] = f"{folder}/package.json"
        package = dependencies.read_package(project / "package.json")
        commands.append(_node_command(project, package))
    if not recipe:
        raise UsageError(
            f"--from: {project} has no Dockerfile, requirements.txt or package.json; add one, "
            "or name the folder that has it"
        )
    recipe["copy"] = {folder: "/app"}
    if _script(package, "build"):
        recipe["run"] = ["npm run build"]
    if (command := next(filter(None, commands), None)) is None:
        raise UsageError(
            f"--from: cannot tell how {project} starts; add a Procfile with a line such as "
            "`web: python3 serve.py`"
        )
    env = {"PORT": str(DEFAULT_PORT)} | ({"PYTHONUNBUFFERED": "1"} if "pip" in recipe else {})
    return Guess({"debian": recipe, "command": command, "workdir": "/app", "env": env})


def _from_procfile(project: Path) -> list[str] | None:
    file = project / "Procfile"
    web = re.search(r"^web:[ \t]*(\S.*)", read_text(file), re.M) if file.is_file() else None
    # Debian has no program that is named `python`.
    return ["sh", "-c", re.sub(r"(?<!\S)python(?!\S)", "python3", web[1])] if web else None


def _python_command(project: Path) -> list[str] | None:
    names = (f"{package}{name}.py" for package in _PYTHON_PACKAGES for name in _PYTHON_MODULES)
    scripts = [name for name in names if (project / name).is_file()]
    required = read_text(project / "requirements.txt").lower()
    for script in scripts:
        if found := _APPLICATION.search((project / script).read_text("utf-8-sig", "replace")):
            application = f"{script.removesuffix('.py').replace('/', '.')}:{found[1]}"
            if found[2] == "Flask" and "gunicorn" in required:
                return ["gunicorn", "--bind", f"0.0.0.0:{DEFAULT_PORT}", application]
            if found[2] == "Flask":
                return ["flask", "--app", application, "run", *_EVERY_ADDRESS]
            if not re.search(r"uvicorn|fastapi\[(standard|all)", required):
                raise UsageError(
                    f"{project / 'requirements.txt'}: has no server for {application}; add uvicorn"
                )
            return ["uvicorn", application, *_EVERY_ADDRESS]
    return ["python3", scripts[0]] if scripts else None


def _node_command(project: Path, package: dict[str, object]) -> list[str] | None:
    if start := _script(package, "start"):
        # Node alone starts sooner than npm does, and gets the stop signal itself.
        is_plain = re.fullmatch(r"node( [\w./=-]+)+", start) and not _script(package, "prestart")
        return shlex.split(start) if is_plain else ["npm", "start"]
    names = (name for name in (package.get("main"), *_NODE_SCRIPTS) if isinstance(name, str))
    return next((["node", name] for name in names if os.path.isfile(project / name)), None)


def _script(package: dict[str, object], name: str) -> str:
    scripts = package.get("scripts")
    return str(scripts.get(name, "")) if isinstance(scripts, dict) else ""
