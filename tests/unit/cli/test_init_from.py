"""`fleetspec init --from`, around the kinds of project that people have."""

import json

import pytest

from fleetspec import images, spec
from tests.support.specs import run, write

FASTAPI = {"requirements.txt": "FastAPI\nUvicorn", "app/main.py": "api: FastAPI = FastAPI()"}
FLASK = {"requirements.txt": "flask", "app.py": "import flask\nsite = flask.Flask(__name__)"}


def project(directory, files):
    for name, content in files.items():
        write(directory, content, name)
    return directory


def package(**settings):
    return {"package.json": json.dumps(settings), "index.js": ""}


@pytest.mark.parametrize(
    ("files", "command"),
    [
        (FASTAPI, "uvicorn app.main:api --host 0.0.0.0 --port 8080"),
        (FLASK, "flask --app app:site run --host 0.0.0.0 --port 8080"),
        (FLASK | {"requirements.txt": "gunicorn"}, "gunicorn --bind 0.0.0.0:8080 app:site"),
        (FLASK | {"Procfile": "web: python app.py $PORT\r\n"}, "sh -c python3 app.py $PORT"),
        ({"requirements.txt": "", "server.py": ""}, "python3 server.py"),
        (package(), "node index.js"),
        (package(scripts={"start": "node dist/a.js", "build": "tsc"}), "node dist/a.js"),
        (package(scripts={"start": "next start"}), "npm start"),
    ],
)
def test_the_command_is_worked_out(tmp_path, files, command):
    source = project(tmp_path / "My Bot: #1", files)
    assert run("init", tmp_path / "fleet", "--from", source).returncode == 0
    fleet = spec.load(tmp_path / "fleet")
    image = fleet.images[fleet.tenants["demo"].agents["my-bot-1"].image]
    assert (" ".join(image.command), image.workdir) == (command, "/app")
    assert {f"/app/{name}" for name in files} <= images.contents(image).keys()
    assert image.debian.run == (("npm run build",) if "tsc" in str(files) else ())


def test_a_fleet_inside_a_project_keeps_its_key_from_every_build(tmp_path, monkeypatch):
    files = {"Dockerfile": "FROM a\nEXPOSE 1\nFROM b\nEXPOSE 53/udp 3000", ".dockerignore": "*.log"}
    monkeypatch.chdir(project(tmp_path / "bot", files | FASTAPI))
    assert run("init", "--from", ".").returncode == 0
    fleet = spec.load(tmp_path / "bot")
    assert fleet.tenants["demo"].agents["bot"].port == 3000
    assert not any("key" in path for path in images.contents(fleet.images["bot"]))
    assert (tmp_path / "bot/.dockerignore").read_text() == "*.log\n/secrets\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "is not a folder"),
        ({"README": ""}, "has no Dockerfile, requirements.txt or package.json"),
        ({"requirements.txt": ""}, "add a Procfile"),
        (FASTAPI | {"requirements.txt": "fastapi"}, "add uvicorn"),
        ({"package.json": "{"}, "not valid JSON"),
    ],
)
def test_a_project_that_cannot_be_read_writes_nothing(tmp_path, files, message):
    result = run("init", tmp_path / "fleet", "--from", project(tmp_path / "bot", files))
    assert (result.returncode, (tmp_path / "fleet").exists()) == (2, False)
    assert message in result.stderr
