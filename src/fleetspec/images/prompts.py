"""The tree of a git commit, as an artifact. Nothing is checked out, so no hook or filter runs."""

import gzip
import io
import os
import posixpath
import re
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fleetspec.contract.groups import PROMPTS_ARCHIVE
from fleetspec.errors import FleetspecError
from fleetspec.images import archive, tools
from fleetspec.images.archive import Entry, File, Link
from fleetspec.images.extraction import quoted
from fleetspec.spec import secrets
from fleetspec.spec.git import GitError, Repository, run_git

# A guest keeps the tree in its memory.
MAX_BYTES = 16 * 2**20
MAX_ENTRIES = 10_000
COMMIT_FILE = "commit"

_MAX_LISTING = 4 * 2**20
_REMOTE = "fleetspec"
_GIVE_LOGIN = """!f() { printf 'username=%s\\npassword=%s\\n' "$LOGIN_NAME" "$LOGIN_SECRET"; }; f"""
# A git hook that runs fleetspec leaves these pointing at its own repository.
_NOT_INHERITED = re.compile(r"GIT_(WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|TRACE.*)")


def look_up(repository: Repository) -> str:
    """Return the commit that the ref names. As in git, a tag comes before a branch."""
    ref = repository.ref
    with tempfile.TemporaryDirectory() as scratch:
        git = _Git(repository, Path(scratch), "sha1")
        listing = git.run("ls-remote", "--", _REMOTE, ref, f"{ref}^{{}}").decode(errors="replace")
    lines: list[tuple[str, str]] = re.findall(r"(?m)^(\w+)\t(.+)$", listing)
    commits = {name: commit for commit, name in lines}
    for name in (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
        if name in commits:
            return commits.get(f"{name}^{{}}", commits[name])
    raise _error(repository, "there is no such branch or tag; name one, or a commit's whole id")


def build(target: Path, repository: Repository, commit: str) -> None:
    git = _Git(repository, target.parent / "git", "sha1" if len(commit) == 40 else "sha256")
    try:
        git.run("fetch", "--quiet", "--no-tags", "--depth=1", _REMOTE, commit)
    except FleetspecError:
        # Older servers send only what a ref names.
        git.run("fetch", "--quiet", "--tags", _REMOTE, "+refs/heads/*:refs/heads/*")
    if git.read_objects([commit]).split()[1] != b"commit":
        remedy = "push that again, or run `fleetspec lock --update`"
        raise _error(repository, f"it has no commit {commit}; {remedy}")
    tar = target.parent / "tree.tar"
    archive.write(tar, _tree(git, commit))
    packed = File(gzip.compress(tar.read_bytes(), mtime=0))
    files = {PROMPTS_ARCHIVE: packed, COMMIT_FILE: File(f"{commit}\n".encode())}
    archive.write_artifact(target, files)


def _tree(git: "_Git", commit: str) -> dict[str, Entry]:
    # The limit is needed because a few trees that name each other give an enormous listing.
    listing = git.run("ls-tree", "-r", "-t", "-l", "-z", commit, max_bytes=_MAX_LISTING)
    rows = re.findall(rb"(\d+) (\w+) (\w+) +(\d+|-)\t([^\0]+)\0", listing)
    blobs = [row for row in rows if row[1] == b"blob"]
    size = sum(int(row[3]) for row in blobs)
    if len(listing) >= _MAX_LISTING or len(rows) > MAX_ENTRIES or size > MAX_BYTES:
        raise _error(
            git.repository,
            f"its tree is over {MAX_BYTES >> 20}MiB or {MAX_ENTRIES:,} entries; "
            "keep the prompts in a repository or a branch of their own",
        )
    for _, kind, _, _, path in rows:
        if kind == b"commit" or not {b"", b".", b".."}.isdisjoint(path.split(b"/")):
            what = "a submodule" if kind == b"commit" else "no plain path"
            name = quoted(os.fsdecode(path))
            raise _error(git.repository, f"{name} is {what}; commit plain files instead")
    contents = io.BytesIO(git.read_objects([row[2].decode() for row in blobs]))
    entries: dict[str, Entry] = {}
    for mode, _, _, length, path in blobs:
        contents.readline()
        name, content = os.fsdecode(path), contents.read(int(length) + 1)[:-1]
        entries[name] = File(content, executable=mode == b"100755")
        if mode == b"120000":
            entries[name] = link = Link(os.fsdecode(content))
            end = posixpath.normpath(posixpath.join(posixpath.dirname(name), link.target))
            if end.split("/")[0] in ("", ".."):
                raise _error(git.repository, f"the link {quoted(name)} leaves the tree; remove it")
    return entries


class _Git:
    """A bare repository with one remote. The URL is configuration, so it is never an option."""

    def __init__(self, repository: Repository, directory: Path, object_format: str) -> None:
        tools.require("git")
        self.repository = repository
        self.env = {k: v for k, v in os.environ.items() if not _NOT_INHERITED.fullmatch(k)}
        self.env |= {
            "GIT_DIR": str(directory),
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:file",
            "GIT_TERMINAL_PROMPT": "0",
        }
        self._set("http.lowSpeedLimit", "1")
        self._set("http.lowSpeedTime", "120")
        self._set("maintenance.auto", "false")
        url = repository.url
        self._set(f"remote.{_REMOTE}.url", url if isinstance(url, str) else self._secret_url(url))
        self.run("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}")

    def _secret_url(self, reference: secrets.SecretRef) -> str:
        """Return the URL without its login, which git would put in its helper's command line."""
        url = os.fsdecode(secrets.resolve(reference))
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = None
        if parts is None or not unquote(url).isprintable():
            raise _error(self.repository, "the secret is no URL; correct it")
        if parts.scheme not in ("http", "https") or parts.username is None:
            return url
        self.env["LOGIN_NAME"] = unquote(parts.username)
        self.env["LOGIN_SECRET"] = unquote(parts.password or "")
        self._set("credential.helper", "")  # or the operator's own would store it
        self._set("credential.helper", _GIVE_LOGIN)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    def _set(self, key: str, value: str) -> None:
        count = int(self.env.get("GIT_CONFIG_COUNT") or 0)
        self.env[f"GIT_CONFIG_KEY_{count}"], self.env[f"GIT_CONFIG_VALUE_{count}"] = key, value
        self.env["GIT_CONFIG_COUNT"] = str(count + 1)

    def read_objects(self, ids: list[str]) -> bytes:
        return self.run("cat-file", "--batch", stdin="".join(f"{each}\n" for each in ids).encode())

    def run(self, *arguments: str, stdin: bytes = b"", max_bytes: int | None = None) -> bytes:
        try:
            return run_git(*arguments, env=self.env, stdin=stdin, max_bytes=max_bytes, detach=True)
        except GitError as error:
            # Git's message may quote the URL, so it is left out when the URL is a secret.
            said = tools.excerpt(str(error)) if isinstance(self.repository.url, str) else ""
            problem = f"git cannot read it; check that `git ls-remote` can, with no prompt{said}"
            raise _error(self.repository, problem) from None


def _error(repository: Repository, complaint: str) -> FleetspecError:
    return FleetspecError(f"consistency_groups.{repository.groups[0]}: {repository}: {complaint}")
