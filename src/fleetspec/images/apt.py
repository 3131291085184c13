"""Where Debian packages come from, and which versions those sources offer."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from pathlib import Path

from fleetspec.errors import FleetspecError
from fleetspec.images import tools

MIRROR_VARIABLE = "FLEETSPEC_DEBIAN_MIRROR"
DEFAULT_MIRROR = "http://deb.debian.org/debian"
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# These suites get their fixes directly, so Debian publishes no security suite for them.
_ROLLING_SUITES = ("sid", "unstable")
_INHERITED_SETTING = re.compile(
    r"^Acquire::(https?::Proxy\S*|Check-Valid-Until|Check-Date) .*;$", re.IGNORECASE | re.MULTILINE
)


def is_installed() -> bool:
    return shutil.which("apt-get") is not None


def url_of(mirror: str | None) -> str:
    return (mirror or os.environ.get(MIRROR_VARIABLE) or DEFAULT_MIRROR).rstrip("/")


def inherited_settings() -> str:
    """Return the settings of this machine's apt that a build needs to reach a mirror."""
    known = tools.run("apt-config", "dump", doing="read apt's settings")
    inherited = [match[0] for match in _INHERITED_SETTING.finditer(known)]
    return "\n".join([*inherited, 'Acquire::Retries "3";', ""])


def preferences(versions: Mapping[str, str]) -> str:
    """Return the file that lets apt install these versions, and no other version or package."""
    rules = [(name, f"version {version}", 1001) for name, version in versions.items()]
    return "".join(
        f"Package: {name}\nPin: {pin}\nPin-Priority: {priority}\n\n"
        for name, pin, priority in (*rules, ("*", "release *", -1))
    )


def sources(suite: str, mirror: str | None) -> list[str]:
    """Return the lines of a sources.list, which always include the suite's security updates."""
    if suite in _ROLLING_SUITES:
        return _main_sources(suite, mirror)
    with _security_index(suite, mirror) as security:
        return [*_main_sources(suite, mirror), *security.sources]


@contextlib.contextmanager
def index(lines: Sequence[str], deadline: float | None = None) -> Iterator["Index"]:
    """Download the package lists of these sources into a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-apt-") as directory:
        yield Index(Path(directory), lines, deadline)


def indexes(suite: str, mirror: str | None, deadline: float) -> Generator["Index", None, None]:
    """Yield the small index of security updates, and then the rest, while there is time."""
    if suite not in _ROLLING_SUITES:
        with _security_index(suite, mirror, deadline) as security:
            yield security
    with index(_main_sources(suite, mirror), deadline) as main:
        yield main


class Index:
    """A private apt state, which sees none of this machine's sources, packages or hooks."""

    def __init__(self, root: Path, lines: Sequence[str], deadline: float | None = None) -> None:
        """`deadline`, by the monotonic clock, ends every command of this index."""
        tools.require("apt-get", "apt-cache", "apt-config")
        self.sources, self._deadline = lines, deadline
        self._env = {**os.environ, "APT_CONFIG": str(root / "apt.conf"), "LC_ALL": "C"}
        for directory in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists"):
            (root / directory).mkdir(parents=True)
        (root / "var/cache/apt").mkdir(parents=True)
        (root / "status").touch()
        (root / "etc/apt/sources.list").write_text("\n".join([*lines, ""]))
        keys = tools.run("apt-config", "shell", "D", "Dir::Etc::TrustedParts/d", doing="find keys")
        settings = {
            "Dir": root,
            "Dir::State::status": root / "status",
            "Dir::Etc::Trusted": DEBIAN_KEYRING,
            "Dir::Etc::TrustedParts": keys.strip().removeprefix("D=").strip("'"),
            "APT::Architecture": "amd64",
            "APT::Architectures": "amd64",
            "APT::Install-Recommends": "false",
            "pkgCacheGen::ForceEssential": ",",  # or apt would count itself as essential
            "Acquire::Languages": "none",
            "APT::Cmd::Pattern-Only": "true",  # or an unknown name would be a regular expression
            **({} if deadline is None else {"Acquire::Retries": "0"}),
        }
        own = "".join(f'{key} "{value}";\n' for key, value in settings.items())
        (root / "apt.conf").write_text(inherited_settings() + own)
        self._run("apt-get", "update", "--error-on=any", doing="read Debian's package lists")

    def versions(self, packages: Sequence[str], doing: str) -> dict[str, str]:
        """Return the version of every package that installing these would bring."""
        output = self._run("apt-get", "install", "--simulate", "--", *packages, doing=doing)
        return dict(re.findall(r"(?m)^Inst (\S+) \((\S+) ", output))

    def newer(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Return the later versions that these sources offer of the given packages."""
        latest = dict(versions)
        for name, version in self._offers(versions):
            if _is_later(version, latest[name]):
                latest[name] = version
        return dict(sorted(latest.items() - versions.items()))

    def lacking(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Return the given versions that these sources do not offer."""
        return dict(sorted(versions.items() - self._offers(versions)))

    def _offers(self, packages: Collection[str]) -> set[tuple[str, str]]:
        if not packages:
            return set()
        doing = "read Debian's package lists"
        output = self._run("apt-cache", "madison", "--", *packages, doing=doing)
        offers: list[tuple[str, str]] = re.findall(r"(?m)^ *([^\s:]+)\S* \| +(\S+) \|", output)
        return {(name, version) for name, version in offers if name in packages}

    def _run(self, *command: str, doing: str) -> str:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise FleetspecError(f"cannot {doing} in time; check the mirror")
        remedy = "check the package names, the suite and the mirror"
        return tools.run(*command, doing=doing, remedy=remedy, env=self._env, timeout=left)


def security_updates(suite: str, mirror: str | None, versions: Mapping[str, str]) -> dict[str, str]:
    """Return the packages that have a security update to a later version than the given one."""
    rolling = suite in _ROLLING_SUITES
    with index(sources(suite, mirror)) if rolling else _security_index(suite, mirror) as found:
        return found.newer(versions)


def _main_sources(suite: str, mirror: str | None) -> list[str]:
    url = url_of(mirror)
    has_updates = url == DEFAULT_MIRROR and suite not in _ROLLING_SUITES
    return [f"deb {url} {name} main" for name in (suite, *[f"{suite}-updates"] * has_updates)]


@contextlib.contextmanager
def _security_index(
    suite: str, mirror: str | None, deadline: float | None = None
) -> Iterator[Index]:
    """Mirrors keep the security suite beside the main archive or inside it, or not at all."""
    url = url_of(mirror)
    places = dict.fromkeys((f"{url}-security", url, f"{DEFAULT_MIRROR}-security"))
    failures = ""
    for place in places:
        with contextlib.ExitStack() as stack:
            try:
                found = stack.enter_context(index([f"deb {place} {suite}-security main"], deadline))
            except tools.ToolError as error:
                failures += error.output
                continue
            yield found
            return
    raise FleetspecError(
        f"cannot read the suite {suite}-security at {' or '.join(places)}; check the suite and "
        f"the network, or have the mirror serve it{tools.excerpt(failures)}"
    )


def _is_later(version: str, other: str) -> bool:
    if version == other:
        return False
    try:
        tools.run("dpkg", "--compare-versions", version, "le", other, doing="compare versions")
    except tools.ToolError:
        return True
    return False
