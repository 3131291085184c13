"""Loads a fleet from a git revision, without touching the work tree or the index."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fleetspec.errors import UsageError
from fleetspec.spec import files
from fleetspec.spec.fleet import Fleet
from fleetspec.spec.git import GitError, run_git
from fleetspec.spec.loader import load
from fleetspec.spec.model.document import Document
from fleetspec.spec.problems import Problem, SpecError


@contextlib.contextmanager
def fleet_at(present: Fleet, revision: str, *beside: str) -> Iterator[Fleet | None]:
    """Yield the fleet, or None if it did not exist. Its files and `beside` last for the block."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-") as scratch:
        checkout = _Checkout(present.directory, revision, Path(scratch).resolve())
        directory = checkout.copy_of(present.directory)
        names = [present.path.name]
        if present.path.is_dir():
            names = [name for name in checkout.listing() if name.lower().endswith(files.SUFFIXES)]
            names.append(files.TENANTS_DIR)
        for name in (*names, files.IGNORE_FILE, *beside):
            checkout.extract(directory / name)
        path = directory if present.path.is_dir() else directory / present.path.name
        try:
            if present.path.is_dir() and directory.is_dir():
                # A file that is now ignored is skipped there too, unless it was in the fleet.
                read = set(files.find_files(directory))
                for file in read.intersection(files.ignored_files(directory, present.directory)):
                    is_copy = file.parent.resolve().is_relative_to(checkout.mirror)
                    if is_copy and not files.fleet_sections(file, Document.model_fields):
                        file.unlink()
            yield load(path, checkout.locate, as_baseline=True) if files.find_files(path) else None
        except SpecError as error:
            raise SpecError(map(checkout.relabel, error.problems)) from None


class _Checkout:
    """Extracts files as they are asked for, so a fleet in a large repository stays quick."""

    def __init__(self, directory: Path, revision: str, scratch: Path) -> None:
        self.directory = directory
        self.revision = revision
        self.scratch = scratch
        # The copy has the original's whole path, so that `..` means the same in both.
        self.mirror = scratch / "tree"
        self.cwd = directory
        unknown = f"--against: {revision} is no fleet on disk, and"
        untracked = f"{unknown} {directory} is not in a git repository; name an earlier copy"
        top = self.git("rev-parse", "--show-toplevel", failure=untracked)
        self.cwd = Path(top.removesuffix("\n"))
        tree = self.git(
            *("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{tree}}"),
            failure=f"{unknown} git knows no such revision; check its name, or fetch it",
        )
        self.git("read-tree", tree.strip())
        self.tracked = self.git("ls-files", "-z").split("\0")[:-1]
        self.top = self.copy_of(self.cwd)
        self.extracted: set[str] = set()
        (self.top / ".git").mkdir(parents=True)  # the search for ignore files ends here

    def git(self, *arguments: str, given: str = "", failure: str = "") -> str:
        options = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
        env = {**os.environ, "GIT_INDEX_FILE": str(self.scratch / "index")}
        try:
            output = run_git(*options, *arguments, cwd=self.cwd, env=env, stdin=os.fsencode(given))
        except GitError as error:
            said = str(error).partition("\n")[0]
            message = failure or f"--against: cannot read {self.revision}; check the repository"
            raise UsageError(f"{message} (git: {said})" if said else message) from None
        return os.fsdecode(output)

    def copy_of(self, path: Path) -> Path:
        return self.mirror / path.relative_to(path.anchor)

    def listing(self) -> list[str]:
        """Return the files directly in the fleet's directory."""
        here = self.directory.relative_to(self.cwd)
        return [path.name for path in map(Path, self.tracked) if path.parent == here]

    def extract(self, path: Path) -> None:
        if not path.is_relative_to(self.top):
            return
        wanted = "" if path == self.top else f"{path.relative_to(self.top)}/"
        names = [
            name
            for name in self.tracked
            # What is under the path, or a link that leads to it.
            if (f"{name}/".startswith(wanted) or wanted.startswith(f"{name}/"))
            and name not in self.extracted
        ]
        if not names:
            return
        self.extracted.update(names)
        listed = "".join(f"{name}\0" for name in names)
        self.git("checkout-index", "-z", "--stdin", f"--prefix={self.top}/", given=listed)
        for name in names:
            if (link := self.top / name).is_symlink():
                self.extract(Path(os.path.normpath(link.parent / link.readlink())))

    def locate(self, path: Path) -> Path:
        """Return the revision's copy of a path, or the current one if git does not track it."""
        self.extract(path)
        for directory in {*path.parents, *Path(os.path.realpath(path)).parents}:
            self.extract(directory / files.GIT_IGNORE)
            self.extract(directory / files.DOCKER_IGNORE)
            self.extract(directory / files.IGNORE_FILE)
        is_submodule = path.is_dir() and not any(path.iterdir())
        if (path.exists() and not is_submodule) or not path.is_relative_to(self.mirror):
            return path
        return Path("/", path.relative_to(self.mirror))

    def relabel(self, problem: Problem) -> Problem:
        file = problem.position.file.replace(f"{self.top}/", f"{self.revision}:")
        message = problem.message.replace(f"{self.top}/", f"{self.revision}:")
        return Problem(problem.position._replace(file=file), message)
