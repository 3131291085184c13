"""Resolves a spec's images, with the local files that their builds take."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from fleetspec.spec import dependencies, dockerfile, private_files
from fleetspec.spec.context import Context, frozen
from fleetspec.spec.conversion import by_name
from fleetspec.spec.fleet import Copy, DebianRecipe, DockerBuild, Image
from fleetspec.spec.model import images as model
from fleetspec.spec.oci import Archived, Published, split_archive
from fleetspec.spec.problems import SpecError, suggest
from fleetspec.spec.text import read_text
from fleetspec.spec.tree import KeyPath

DOCKERFILES = ("Dockerfile", "Containerfile")
_PIP_PACKAGES = ("ca-certificates", "python3", "python3-pip")
_NPM_PACKAGES = ("ca-certificates", "nodejs", "npm")


def resolve_images(context: Context, *, as_baseline: bool) -> Mapping[str, Image]:
    resolver = _Resolver(context, as_baseline)
    images = context.document.images
    return frozen((name, resolver.image(name, given)) for name, given in images.items())


class _Resolver:
    def __init__(self, context: Context, is_baseline: bool) -> None:
        self.context, self.is_baseline = context, is_baseline
        self.report = context.report

    def image(self, name: str, given: model.Image) -> Image:
        at, secrets = ("images", name), given.build_secrets
        workdir = given.workdir or ("/" if given.debian else "")
        if self.context.document.promote_from:  # The other fleet builds it.
            given, secrets = given.model_copy(update=dict.fromkeys(("build", "debian", "oci"))), {}
        return Image(
            name=name,
            build=self._build(at, given.build, given.registry) if given.build else None,
            debian=self._recipe((*at, "debian"), given.debian) if given.debian else None,
            oci=self._oci(at, given.oci, given.registry) if given.oci else None,
            build_secrets=frozen(
                (key, self.context.secret_text(secret, (*at, "build_secrets", key)))
                for key, secret in secrets.items()
            ),
            command=given.command or (),
            env=frozen(given.env.items()),
            workdir=workdir,
            start=given.start,
        )

    def _oci(
        self, at: KeyPath, reference: str, access: model.Registry | None
    ) -> Archived | Published:
        if archive := split_archive(reference):
            if access:
                message = "an archive comes from no registry; remove `registry`"
                self.report.add((*at, "registry"), message)
            return Archived(reference, self.context.local_path(archive[0]), archive[1])
        return self._published(at, reference, access)

    def _published(self, at: KeyPath, reference: str, access: model.Registry | None) -> Published:
        if access is None:
            return Published(reference)
        login = None
        if access.username and access.password:
            password = self.context.secret_text(access.password, (*at, "registry", "password"))
            login = (access.username, password)
        ca = self.context.local_path(access.ca) if access.ca else None
        return Published(reference, login, ca, access.insecure)

    def _build(
        self, image: KeyPath, given: model.Build, access: model.Registry | None
    ) -> DockerBuild | None:
        at, folder = (*image, "build"), self.context.local_path(given.context)
        if not self.context.locate_input(folder).is_dir():
            message = f"`{given.context}` is not a folder; name the one that holds the Dockerfile"
            self.report.add(at, message)
            return None
        names = [folder / name for name in DOCKERFILES]
        if given.dockerfile:
            names = [self.context.local_path(given.dockerfile)]
        if (file := self._first_file(names)) is None:
            missing = os.path.relpath(names[0], self.context.directory)
            advice = "name one as `build.dockerfile`, by its path from the fleet's directory"
            self.report.add(at, f"there is no {missing}; {advice}")
            return None
        try:
            parsed = dockerfile.parse(read_text(file), file, given.args)
            own = names[0].with_name(f"{file.name}.dockerignore"), folder / ".containerignore"
            ignores = read_text(found) if (found := self._first_file(own)) else ""
        except SpecError as error:
            self.report.problems += error.problems
            return None
        for name in given.args.keys() - parsed.args:
            advice = suggest(name, parsed.args, "declare it there, or remove it")
            self.report.add((*at, "args", name), f"{file.name} has no `ARG {name}`; {advice}")
        if given.target and given.target.lower() not in parsed.stages:
            advice = suggest(given.target, parsed.stages, "name one with FROM ... AS NAME")
            self.report.add((*at, "target"), f"{file.name} has no such stage; {advice}")
        references = dict.fromkeys(base.reference for base in parsed.bases)
        bases = tuple(self._published(image, reference, access) for reference in references)
        if access and len(registries := sorted({base.registry for base in bases})) != 1:
            self.report.add(
                (*image, "registry"),
                f"`registry` is for one registry, and {file.name} uses "
                f"{' and '.join(registries) or 'none'}; remove it, and use `docker login`",
            )
        context, args = self._copy(at, folder, "/"), frozen(given.args.items())
        return DockerBuild(context, parsed, ignores, given.target, args, bases)

    def _recipe(self, at: KeyPath, given: model.Debian) -> DebianRecipe:
        pip = self._dependencies((*at, "pip"), given.pip, "requirements.txt", dependencies.of_pip)
        npm = self._dependencies((*at, "npm"), given.npm, "package.json", dependencies.of_npm)
        copies = []
        for written, destination in given.files.items():
            place, path = (*at, "copy", written), self.context.local_path(written)
            self._exists(place, written)
            copy = self._copy(place, path, destination, written)
            if npm:  # Modules that were installed for this machine would hide the image's own.
                modules = npm[0].fleet_directory / npm[0].from_fleet / "../node_modules"
                inside = private_files.within([private_files.real(modules)], path, copy.source)
                copy = replace(copy, withheld=copy.withheld | inside)
            copies.append(copy)
        packages = {*given.packages, *_PIP_PACKAGES * bool(pip), *_NPM_PACKAGES * bool(npm)}
        return by_name(
            DebianRecipe, given, packages=tuple(sorted(packages)), pip=pip, npm=npm, copy=(*copies,)
        )

    def _dependencies(
        self,
        at: KeyPath,
        written: str | None,
        usual_name: str,
        find: Callable[[Path, dependencies.Locate], list[Path]],
    ) -> tuple[Copy, ...]:
        if written is None or not self._exists(at, written):
            return ()
        first = self.context.local_path(written)
        if first.is_dir() or self.context.locate_input(first).is_dir():
            first /= usual_name
        elif usual_name == "package.json":
            first = first.with_name(usual_name)  # The spec may name the lock file.
        try:
            paths = find(first, self.context.locate_input)
        except SpecError as error:
            self.report.problems += error.problems
            return ()
        top = os.path.commonpath([first.parent, *paths])
        return tuple(self._copy(at, path, f"/{os.path.relpath(path, top)}") for path in paths)

    def _first_file(self, paths: Iterable[Path]) -> Path | None:
        return next(filter(Path.is_file, map(self.context.locate_input, paths)), None)

    def _exists(self, at: KeyPath, written: str) -> bool:
        exists = os.path.exists(self.context.locate_input(self.context.local_path(written)))
        if not exists:
            self.report.add(at, f"`{written}` does not exist from the fleet's directory; fix it")
        return exists

    def _copy(self, at: KeyPath, path: Path, destination: str, written: str = "") -> Copy:
        directory = self.report.source.bases[self.report.source.position(*at).file]
        source = self.context.locate_input(path)
        from_fleet = os.path.relpath(path, directory)
        if not self.is_baseline:
            self._refuse_secret(at, private_files.real(path), written or from_fleet)
        withheld = private_files.within(self._secret_files | self._own_files, path, source)
        return Copy(source, destination, directory, from_fleet, frozenset(withheld))

    def _refuse_secret(self, at: KeyPath, path: Path, written: str) -> None:
        if ".git" in path.relative_to(os.path.commonpath((path, self.context.directory))).parts:
            message = f"`{written}` is git's own data, which can hold secrets; remove it here"
            self.report.add(at, message)
        elif path in self._secret_files:
            self.report.add(
                at,
                f"`{written}` is a file that the spec names as a secret, and every guest can "
                "read its image; remove it here, and use an agent's `secrets`",
            )

    @functools.cached_property
    def _secret_files(self) -> set[Path]:
        return private_files.secret_files(self.context)

    @functools.cached_property
    def _own_files(self) -> set[Path]:
        return private_files.own_files(self.context)
