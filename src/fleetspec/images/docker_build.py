"""An image built from a Dockerfile, by buildah, podman or Docker.

The engine gets a copy of the folder without secrets and ignored files, and base images that are
already pinned and fetched. So it needs no registry login, and all three build the same inputs.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.images import archive, container, local_files, oci_archive, registry, sources, tools
from fleetspec.images.archive import Directory, Entry, File, Link
from fleetspec.images.build_secrets import BuildSecrets, LeakError
from fleetspec.spec.fleet import Image
from fleetspec.spec.oci import Archived, Published

ENGINE_VARIABLE = "FLEETSPEC_BUILD_ENGINE"
# Raising this renames every such image, which restarts their agents.
_RECIPE = 1
# A chroot needs no container runtime or network set-up. Docker's format keeps HEALTHCHECK.
_WITHOUT_A_DAEMON = ("--layers", "--isolation=chroot", "--format=docker", "--pull=never")
_OPTIONS = {  # by engine, in order of preference
    "buildah": _WITHOUT_A_DAEMON,
    "podman": _WITHOUT_A_DAEMON,
    "docker": ("--progress=plain", "--network=host"),
}
_STEP = re.compile(r"^(?:\[\d+/\d+\] )?STEP \d+/\d+: (.*)\n", re.MULTILINE)
_BUILDKIT_FAILURE = re.compile(r"^(#\d+) ERROR", re.MULTILINE)


def name(image: Image, pins: Mapping[Published, str]) -> str:
    """Without its pins, the name is a placeholder for offline commands, and is never built."""
    build = image.build
    assert build
    context = sources.digest(local_files.entries([build.context]))
    steps = (build.dockerfile.text, build.target, dict(build.args), list(pins.values()))
    inputs = (_RECIPE, context, build.engine_ignores, steps, bool(image.command))
    return f"image-{fingerprint(('build', *inputs))}"


def build(target: Path, image: Image, pins: Mapping[Published, str]) -> None:
    given, scratch = image.build, target.parent
    assert given and all(pins.values())
    engine, hidden = _Engine(image), BuildSecrets(image)
    bases = {base.reference: engine.base(base, pin) for base, pin in pins.items()}
    dockerfile, context = scratch / "Dockerfile", scratch / "context"
    dockerfile.write_text(given.dockerfile.with_bases(bases), "utf-8")
    _write_tree(context, local_files.entries([given.context]))
    # This file takes the place of the folder's .dockerignore, whose rules have been applied.
    (scratch / "Dockerfile.dockerignore").write_text(f"#\n{given.engine_ignores}", "utf-8")
    options = [f"--file={dockerfile}", *(f"--build-arg={k}={v}" for k, v in given.args.items())]
    options += [f"--target={given.target}"] if given.target else []
    options += (f"--secret=id={key},env=FLEETSPEC_SECRET_{key}" for key in hidden.values)
    variables = {f"FLEETSPEC_SECRET_{key}": value for key, value in hidden.values.items()}
    tag = f"localhost/fleetspec-build:{target.stem}"
    try:
        engine.build(tag, context, options, variables)
    except tools.ToolError as error:
        output = error.output
        for reference, local in bases.items():
            output = output.replace(local, reference)
        step, said = _failed_step(output)
        raise hidden.failure(f"{given.dockerfile.name}: {step}", said or output) from None
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        saved = Archived(tag, engine.save(tag, Path(directory)), None)
        try:
            with container.naming(image, given.dockerfile.name):
                fetched = oci_archive.fetched(saved, None, scratch)
                container.convert(target, image, fetched, hidden.refuse_in)
        except LeakError as error:
            engine.run("rmi", tag)  # A later build must not reuse the layer with the secret.
            if engine.program == "docker":
                raise LeakError(
                    f"{error}. Clear Docker's copy with `docker builder prune`"
                ) from None
            raise


def choose_engine(image: str) -> str:
    """Return the engine that the operator named, or else the first that is installed."""
    named = os.environ.get(ENGINE_VARIABLE)
    if named and named not in _OPTIONS:
        raise UsageError(f"{ENGINE_VARIABLE} names no engine; use {', '.join(_OPTIONS)}")
    if program := named or next(filter(shutil.which, _OPTIONS), None):
        return program
    raise FleetspecError(
        f"images.{image}: a Dockerfile needs buildah, podman or Docker; "
        "on Debian, run: sudo apt-get install buildah"
    )


def _failed_step(output: str) -> tuple[str, str]:
    """Return the instruction that failed, and what it printed."""
    if found := _BUILDKIT_FAILURE.search(output):
        title, *lines = re.findall(rf"(?m)^{found[1]} (?!sha256:)(?:\[.*?\] |[\d.]+ )?(.*)", output)
        return title, "\n".join(line for line in lines if line != title)
    *_, step, said = ["the build", *_STEP.split(output)]
    return step, said


class _Engine:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.program = choose_engine(image.name)

    def base(self, source: Published, pin: str) -> str:
        """Give the engine a pinned base image unless it has it, and return its name there."""
        tag = f"localhost/fleetspec-base:{pin.removeprefix('sha256:')}"
        with contextlib.suppress(tools.ToolError):
            self.run("inspect", "--type=image", tag)
            return tag
        with tempfile.TemporaryDirectory() as directory:
            saved = Path(directory, "base.tar")
            with container.naming(self._image, source.reference):
                registry.save(source, pin, saved, tag)
            if self.program == "buildah":
                self.run("pull", f"docker-archive:{saved}")
            else:
                self.run("load", f"--input={saved}")
        return tag

    def build(self, tag: str, context: Path, options: list[str], env: Mapping[str, str]) -> None:
        common = ("build", "--platform=linux/amd64", "--force-rm", f"--tag={tag}")
        self.run(*common, *_OPTIONS[self.program], *options, str(context), env=env)

    def save(self, tag: str, directory: Path) -> Path:
        # The path is relative, because buildah would end it at a colon.
        if self.program == "buildah":
            self.run("push", tag, "docker-archive:image.tar", cwd=directory)
        else:
            self.run("save", "--output=image.tar", tag, cwd=directory)
        return directory / "image.tar"

    def run(
        self, *arguments: str, env: Mapping[str, str] | None = None, cwd: Path | None = None
    ) -> None:
        tools.run(
            self.program,
            *arguments,
            doing=f"build images.{self._image.name}",
            remedy=f"check that {self.program} works, or name another in {ENGINE_VARIABLE}",
            # Docker's older builder would ignore the ignore file, and has no secrets.
            env={**os.environ, "DOCKER_BUILDKIT": "1", **(env or {})},
            cwd=cwd,
        )


def _write_tree(directory: Path, entries: Mapping[str, Entry]) -> None:
    """Write the files with fixed modes, so that the engine's cache depends on their content."""
    for relative, entry in {"": Directory(), **archive.with_parents(entries)}.items():
        path = directory / relative
        match entry:
            case Link(target):
                path.symlink_to(target)
            case Directory():
                path.mkdir()
                path.chmod(0o755)
            case File(Path() as source, executable):
                shutil.copyfile(source, path)
                path.chmod(0o755 if executable else 0o644)
