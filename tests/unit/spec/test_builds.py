"""Dockerfiles, dependency files, and the errors of images that are built from source."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec import images, spec
from fleetspec.spec import dockerfile
from tests.support.specs import document, write


def parse(text, **args):
    return dockerfile.parse(text, Path("Dockerfile"), args)


def fleet_with(directory, image, files):
    for name, content in files.items():
        write(directory, content, name)
    return spec.load(write(directory, document(images={"web": image})))


def recipe(**keys):
    return {"debian": keys, "command": ["run"]}


@pytest.mark.parametrize(
    ("text", "args", "bases"),
    [
        ("from python:3.13-slim", {}, ["python:3.13-slim"]),
        ("FROM scratch", {}, []),
        ("FROM --platform=$BUILDPLATFORM \\\n # why\n\n  a/b AS One\nFROM one", {}, ["a/b"]),
        ("FROM node AS node\nFROM b\nCOPY --from=node / /\nCOPY --from=0 / /", {}, ["node", "b"]),
        ("FROM a\nCOPY --link --from=r.test/uv:1 /uv /bin/", {}, ["a", "r.test/uv:1"]),
        ("FROM a\nCOPY --from=later / /\nFROM b AS later", {}, ["a", "b"]),
        ("FROM a\nRUN --mount=type=bind,from=b,target=/x run --from=c", {}, ["a", "b"]),
        (
            'ARG V="3.12" S\nFROM python:${V}${S:+-$S}\nARG V=9\nFROM b:$V',
            {},
            ["python:3.12", "b:3.12"],
        ),
        ("ARG V=1 S\nFROM python:${V}${S:+-$S}", {"V": "2", "S": "slim"}, ["python:2-slim"]),
        ("ARG R\nFROM ${R:-docker.io}/a:$TARGETARCH", {}, ["docker.io/a:amd64"]),
        ("FROM a\nRUN python3 <<'END'\nfrom os import path\nEND\nFROM b", {}, ["a", "b"]),
        ("FROM a\nCOPY <<-X <<Y /\nfrom c\n\tX\nfrom d\nY\nFROM b", {}, ["a", "b"]),
        ('FROM a\nRUN echo " <<END " $((1<<2))\nFROM b', {}, ["a", "b"]),
        ("# escape=`\nFROM `\n a\nRUN dir c:\\\nFROM b", {}, ["a", "b"]),
    ],
)
def test_a_dockerfiles_bases_are_found_and_can_be_replaced(text, args, bases):
    parsed = parse(text, **args)
    assert [base.reference for base in parsed.bases] == bases
    pinned = parse(parsed.with_bases({base: f"pinned/{n}" for n, base in enumerate(bases)}))
    assert [base.reference for base in pinned.bases] == [f"pinned/{n}" for n in range(len(bases))]


WORDS = ["FROM", "ARG", "COPY", "RUN", "EXPOSE", "AS", "a", "b=c", "$b", "${b:-d}", "--from=e", "#"]


@given(st.lists(st.sampled_from([*WORDS, "<<a", "80", "\\", "\n", "\n", '"'])).map(" ".join))
def test_any_dockerfile_is_parsed_or_refused_with_a_line(text):
    try:
        parsed = parse(text)
    except spec.SpecError as error:
        assert 1 <= error.problems[0].position.line <= text.count("\n") + 1
    else:
        written = {base.reference: "x" for base in parsed.bases}
        assert parsed.with_bases(written).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("image", "files", "message"),
    [
        ({"build": "./app"}, {}, "`./app` is not a folder"),
        ({"build": "./app"}, {"app/x": ""}, "there is no app/Dockerfile"),
        ({"build": "./app"}, {"app/Dockerfile": "RUN x"}, "Dockerfile:1.*has no FROM"),
        ({"build": "./app"}, {"app/Dockerfile": "\nFROM $B"}, "Dockerfile:2.*`build.args`"),
        (
            {"build": {"context": ".", "args": {"VERSON": "1"}}},
            {"Dockerfile": "FROM a\nARG VERSION"},
            "has no `ARG VERSON`.*VERSION",
        ),
        ({"build": {"context": ".", "target": "b"}}, {"Dockerfile": "FROM a"}, "no such stage"),
        ({"build": "."}, {"Dockerfile": b"# \xe9\nFROM a\nRUN \xe9"}, "Dockerfile:3.*not UTF-8"),
        ({"build": {"contxt": "."}}, {}, "unknown key `contxt`.*context"),
        (
            {"build": ".", "registry": {"insecure": True}},
            {"Dockerfile": "FROM a\nFROM r.test/b"},
            "docker.io and r.test",
        ),
        ({"build": ".", "oci": "a"}, {}, "exactly one source"),
        ({"oci": "a", "build_secrets": {"A": {"env": "A"}}}, {}, "runs no command"),
        (recipe(pip="./r.txt"), {}, "`./r.txt` does not exist"),
        (recipe(pip="./r.txt"), {"r.txt": "a\n-e ."}, "r.txt:2.*editable"),
        (recipe(pip="./r.txt"), {"r.txt": "-r base.txt"}, "r.txt:1.*`base.txt` does not exist"),
        (recipe(pip="./r.txt"), {"r.txt": "-f /wheels"}, "`/wheels` is not in the build"),
        (recipe(npm="."), {"package.json": "{\n,}"}, "package.json:2.*not valid JSON"),
        (recipe(npm="."), {"package.json": "[" * 10**5}, "no package.json"),
        (recipe(npm="."), {"package.json": '{"workspaces": []}'}, "not workspaces"),
        (recipe(npm="."), {"package.json": "{}", "yarn.lock": ""}, "versions in yarn.lock"),
    ],
)
def test_a_mistake_is_named(tmp_path, image, files, message):
    with pytest.raises(spec.SpecError, match=message):
        fleet_with(tmp_path, image, files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pip_gets_the_files_that_its_requirements_name_and_no_others(tmp_path, encoding):
    lines = ["-r ../shared/base.txt  # ours", "a==1 \\", " --hash=sha256:0", "./lib[extra]"]
    lines += ["https://me@index.test/b.whl", "wheels/c.whl", "-c https://index.test/c.txt"]
    files = {"app/requirements.txt": "\r\n".join(lines).encode(encoding), "app/main.py": ""}
    files |= {"shared/base.txt": "-cpins.txt\n-r base.txt", "shared/pins.txt": ""}
    files |= {"app/lib/setup.py": "", "app/wheels/c.whl": ""}
    image = fleet_with(tmp_path, recipe(pip="./app"), files).images["web"]
    assert images.contents(image).keys() == files.keys() - {"app/main.py"} | {"app/lib"}
    assert "python3-pip" in image.debian.packages


def test_npm_gets_its_lock_file_and_this_machines_modules_stay_out(tmp_path):
    package = json.dumps({"dependencies": {"lib": "file:lib"}})
    files = {"app/package.json": package, "app/package-lock.json": "{}", "app/lib/index.js": ""}
    image = recipe(npm="./app/package-lock.json", copy={"./app": "/app"})
    fleet = fleet_with(tmp_path, image, files | {"app/node_modules/a/index.js": ""})
    paths = images.contents(fleet.images["web"]).keys()
    assert {"package.json", "package-lock.json", "lib/index.js", "/app/package.json"} <= paths
    assert not any("node_modules" in path for path in paths)
    assert "(`npm` installs it): app/node_modules" in next(images.omissions(fleet))


def test_a_build_of_the_fleets_own_folder_gets_no_secret(tmp_path):
    image = {"build": ".", "build_secrets": {"TOKEN": {"file": "token"}}}
    files = {"Dockerfile": "FROM a", "token": "x", ".dockerignore": "Dockerfile\n.env", ".env": ""}
    fleet = fleet_with(tmp_path, image, files | {"main.py": "", ".git/config": ""})
    assert images.contents(fleet.images["web"]).keys() == {"Dockerfile", ".dockerignore", "main.py"}
