"""Agents' images."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, GetPydanticSchema, model_validator

from fleetspec.spec.model.base import REQUIRED, Many, Section, Table, setting
from fleetspec.spec.model.quantities import Flag
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Command,
    CopyTarget,
    EnvName,
    GuestPath,
    LocalPath,
    Mirror,
    Text,
    Variable,
    matching,
)

Package = Annotated[
    str,
    matching(
        r"[a-z0-9][a-z0-9+.-]+(?:=[A-Za-z0-9.+:~-]+)?", "package name", "list each one separately"
    ),
]
Suite = Annotated[str, matching(r"[a-z][a-z-]{1,31}", "suite", "write a name such as trixie")]
OciReference = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,511}(?:@sha256:[0-9a-f]{64})?"
        r"|(?:[./~]|(?:docker|oci)-archive:)[^\x00-\x1f\x7f]{1,1023}",
        "image reference",
        "write REGISTRY/NAME:TAG, or an archive's path as ./NAME.tar",
        echo=False,
    ),
]
Login = Annotated[
    str, matching(r"[!-9;-~]{1,256}", "user name", "write it without `:` or spaces", echo=False)
]
StageName = Annotated[
    str, matching(r"[A-Za-z][A-Za-z0-9_.-]{0,127}", "stage name", "write the name after `AS`")
]


class Debian(Section):
    """An image built from Debian packages and local files, in the order of these keys.

    `pip`, `npm` and `run` use the image's own programs. They get this machine's network, proxies,
    certificate authorities, pip index and `NPM_CONFIG_REGISTRY`, and none of its other variables.
    Local files that the requirements or `package.json` name come along. Versions that those files
    leave open are chosen at the build, so pin them there. For a package with C code and no wheel,
    add `build-essential` and `python3-dev`. Editable installs, npm workspaces and other tools' lock
    files are refused. The commands run in a chroot, which does not confine root, so build as
    another user unless you trust every dependency.
    """

    packages: Many[Package] = setting([], "Packages to install.")
    pip: LocalPath | None = setting(
        None, "A `requirements.txt`, which the image's own pip installs. It brings Python."
    )
    npm: LocalPath | None = setting(
        None,
        "A `package.json`, installed into `/node_modules` by the lock file beside it. It brings "
        "Node. `devDependencies` are installed only for a recipe with `run`.",
    )
    files: Table[LocalPath, CopyTarget] = setting(
        {},
        "Local files or directories, each with its path in the image. A final `/` means inside.",
        alias="copy",
    )
    run: Many[Text] = setting([], "Shell commands. They run as root, in the image's `workdir`.")
    suite: Suite = setting("trixie", "The Debian release.")
    mirror: Mirror | None = setting(None, "The Debian mirror to build from.")
    revision: Text = setting("", "Any text. Change it to rebuild with the newest packages.")


class Build(Section):
    """An image built from a Dockerfile.

    The engine is the first installed of buildah, podman and Docker, or the one that
    `FLEETSPEC_BUILD_ENGINE` names. It keeps the layers, under images named `localhost/fleetspec-*`,
    which you may remove. fleetspec fetches the base images, so they must be in a registry. Steps
    get this machine's network, and buildah and podman run them in a chroot: build only Dockerfiles
    that you trust. Docker needs BuildKit.
    """

    context: LocalPath = setting(REQUIRED, "The folder whose files the Dockerfile may copy.")
    dockerfile: LocalPath | None = setting(
        None, "By default the `Dockerfile` or `Containerfile` in that folder."
    )
    target: StageName | None = setting(None, "The stage to build. By default the last.")
    args: Table[Variable, Text] = setting({}, "Values for `ARG`. The image may keep them.")


def _folder_alone(value: Any) -> Any:
    return {"context": value} if isinstance(value, str) else value


FolderOrBuild = Annotated[
    Build,
    BeforeValidator(_folder_alone),
    GetPydanticSchema(
        None, lambda schema, of: {"anyOf": [{"type": "string", "title": "path"}, of(schema)]}
    ),
]


class Registry(Section):
    """How to reach an image's registry. The default login is docker's or podman's.

    Registries default to Docker Hub, and credential helpers are asked too. skopeo applies your
    proxies, mirrors and signature policy. Write `NAME@sha256:DIGEST` for a fixed image.
    """

    username: Login | None = setting(None, "The user to log in as.")
    password: Secret | None = setting(None, "That user's password or token.")
    ca: LocalPath | None = setting(None, "A private authority's certificate, in PEM.")
    insecure: Flag = setting(False, "Allow plain HTTP and any certificate, as on loopback.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("needs `username` and `password` together; give both or neither")
        if self.ca and self.insecure:
            raise ValueError("has a `ca` that `insecure` would ignore; keep one")
        return self


class Image(Section):
    """An agent's read-only file system, from one of `build`, `debian` and `oci`.

    A container image must offer linux/amd64, and needs a command, its own or the spec's. Its layers
    may be plain, gzip or zstd. Its devices are dropped, as are extended attributes other than
    capabilities and `user.`.

    An archive is in Docker's or OCI's format, compressed or not, and need not be committed. `docker
    export` does not write one. Its path starts with `.`, `/`, `~`, `docker-archive:` or
    `oci-archive:`, or ends in `.tar`, and holds no colon. `./all.tar:app:1.4` picks one image.

    A build secret has at least 8 characters. A build that leaves one in any layer fails.

    `copy` and `build` leave out the fleet's own files, and what `.gitignore`, `.dockerignore` and
    `.fleetspecignore` list, unless the spec names that path itself. They also read ignore files
    above the copied directory, up to the repository's top, but not git's global or `info/exclude`
    lists. `.fleetspecignore` overrules the others, so `!dist/` brings build output back. Copied
    files belong to root, and are readable by all.

    Resolving Debian versions needs `apt-get` and Debian's archive keys. With a `mirror` or
    `FLEETSPEC_DEBIAN_MIRROR`, the security suite comes from `MIRROR-security`, else the mirror,
    else `deb.debian.org`.

    When an agent without `persist` gets a new image, its files pass to that image's user, and:

    - `/data`, `/home`, `/root`, `/var/lib` and each `VOLUME` stay whole. At the first start, a
      volume gets its own copy of the image's files if it holds no code and fits in half the free
      space. No later image changes that copy.
    - Installed software is deleted: `bin`, `sbin`, `include` and `lib` under `/`, `/usr` and
      `/usr/local`, package managers' state, and any `node_modules`, `site-packages` or
      `dist-packages` that the image has. SQLite databases that the image lacks stay.
    - Where both have a file, the image's wins for code, `.conf`, `.cfg`, `.ini` and `.toml` files,
      `/etc` and `/usr/share`. The agent's copy then moves under `/.fleetspec-replaced`. Any other
      file of the agent's hides the image's.
    - Deletions of the image's files, changes of their owner or mode, and `__pycache__` are undone.

    Declare a `VOLUME` for a multi-file database in the image, so that it never mixes two images'
    files.
    """

    build: FolderOrBuild | None = setting(None, "A folder with a Dockerfile.")
    debian: Debian | None = setting(
        None,
        "A build from Debian packages. It needs `command`, unless its agents have `port: none`.",
    )
    oci: OciReference | None = setting(
        None, "A container image: `REGISTRY/NAME:TAG`, or an archive as `./PATH[:TAG]`."
    )
    registry: Registry | None = setting(
        None, "How to reach the registry of the `oci` image, or of the Dockerfile's base images."
    )
    build_secrets: Table[Variable, Secret] = setting(
        {},
        "Secrets for the build alone: `RUN --mount=type=secret,id=NAME` in a Dockerfile, "
        "and environment variables of `pip`, `npm` and `run`.",
    )
    command: Command | None = setting(
        None, "The program that serves HTTP, and its arguments. Replaces ENTRYPOINT and CMD."
    )
    env: Table[EnvName, Text] = setting(
        {}, "Environment variables. An agent's `env` overrides them."
    )
    workdir: GuestPath | None = setting(
        None, "Where the command starts. By default a container image's WORKDIR, or `/`."
    )
    start: Literal["fresh", "warm"] = setting(
        "fresh", "`warm` templates hold the agent already running; `fresh` ones stop before it."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.build, self.debian, self.oci].count(None) != 2:
            raise ValueError("needs exactly one source; give one of `build`, `debian` and `oci`")
        runs = self.build or (
            self.debian and (self.debian.pip or self.debian.npm or self.debian.run)
        )
        if self.build_secrets and not runs:
            raise ValueError("has `build_secrets`, but its build runs no command; remove them")
        if self.debian and self.registry:
            raise ValueError("is built from `debian`, which uses no `registry`; remove that")
        return self
