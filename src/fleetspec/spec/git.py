"""Runs git, and names the repositories and commits of `git` stores."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fleetspec.contract.host import fingerprint
from fleetspec.errors import FleetspecError, UsageError
from fleetspec.spec.context import TENANT, Context, frozen
from fleetspec.spec.groups import named_stores
from fleetspec.spec.model.groups import ConsistencyGroup, Store
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.secrets import SecretRef

COMMIT = r"[0-9a-f]{40}|[0-9a-f]{64}"
_ARTIFACT = "prompts-"
_DEADLINE = 3600


class GitError(FleetspecError):
    """Git failed. The message is git's own output, which may quote a secret URL."""


class GitMissingError(UsageError):
    """This machine has no git."""


def run_git(
    *arguments: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    max_bytes: int | None = None,
    detach: bool = False,
) -> bytes:
    """Return git's output, cut off at `max_bytes`. A detached git cannot prompt on the terminal."""
    if shutil.which("git") is None:
        raise GitMissingError("git is not installed; install it")
    head = ["sh", "-c", f'"$@" | head -c {max_bytes}', "sh"] if max_bytes else []
    command, pipe = [*head, "git", *arguments], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=cwd, env=env, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=detach
    ) as process:
        try:
            output, errors = process.communicate(stdin, _DEADLINE)
        except subprocess.TimeoutExpired:
            raise GitError(f"git did not finish in {_DEADLINE}s") from None
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if detach else os.kill)(process.pid, signal.SIGKILL)
    if process.returncode:
        raise GitError(errors.decode(errors="replace").strip())
    return output


@dataclass(frozen=True)
class Repository:
    url: str | SecretRef
    ref: str
    groups: tuple[str, ...]  # the consistency groups that use it

    def __str__(self) -> str:
        return f"{self.url}:{self.ref}"


def git_key(store: Store, tenant: str) -> str:
    """Return the key of a tenant's `git` store in `Fleet.repositories`, the lock and `images`."""
    url = store.url if isinstance(store.url, str) else store.url and _as_written(store.url)
    written = repr((url, store.ref or "HEAD"))
    return f"git/{fingerprint(written.replace(TENANT, tenant))}"


def _as_written(secret: Secret) -> dict[str, object]:
    """Keys in the lock depend on this form, which has `directory` and `field` only if given."""
    return {key: value for key, value in secret if value or key in ("env", "file", "command")}


def artifact_name(key: str, commit: str) -> str:
    """Without a commit, the name is a placeholder for offline commands, and is never built."""
    return _ARTIFACT + (commit or f"unpinned-{key.removeprefix('git/')}")


def commit_of(artifact: str) -> str:
    """Return the commit in an artifact's name, or "" for a placeholder."""
    commit = artifact.removeprefix(_ARTIFACT)
    return commit if re.fullmatch(COMMIT, commit) else ""


def resolve_repositories(
    context: Context, users: Iterable[tuple[str, ConsistencyGroup | None]]
) -> Mapping[str, Repository]:
    """`users` gives each agent's tenant and group."""
    names = {id(group): name for name, group in context.document.consistency_groups.items()}
    found: dict[str, Repository] = {}
    for tenant, name in sorted({(tenant, names[id(group)]) for tenant, group in users if group}):
        for _, at, store in named_stores(context, name):
            if store.type != "git" or store.url is None:
                continue
            url: str | SecretRef
            if isinstance(store.url, str):
                url = store.url.replace(TENANT, tenant)
            else:
                url = context.secret_url(store.url, (*at, "url"), tenant, insecure=store.insecure)
            key = git_key(store, tenant)
            groups = tuple(sorted({name, *(found[key].groups if key in found else ())}))
            found[key] = Repository(url, (store.ref or "HEAD").replace(TENANT, tenant), groups)
    return frozen(found.items())
