"""Where Debian packages come from, and which versions those sources offer."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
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


def inherited_settings() -> str:
    """Return the settings of this machine's apt that a build needs to reach a mirror."""
    known = tools.run("apt-config", "dump", doing="read apt's settings")
    inherited = [match[0] for match in _INHERITED_SETTING.finditer(known)]
    return "\n".join([*inherited, 'Acquire::Retries "3";', ""])


def sources(suite: str, mirror: str | None) -> list[str]:
    """Return the lines of a sources.list, which always include the suite's security updates."""
    url = _url(mirror)
    lines = [f"deb {url} {suite} main"]
    if suite in _ROLLING_SUITES:
        return lines
    if url == DEFAULT_MIRROR:
        lines.append(f"deb {url} {suite}-updates main")
    with _security_index(suite, mirror) as security:
        return [*lines, *security.sources]


@contextlib.contextmanager
def index(lines: Sequence[str]) -> Iterator["Index"]:
    """Download the package lists of these sources into a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="fleetspec-apt-") as directory:
        yield Index(Path(directory), lines)


class Index:
    """A private apt state, which sees none of this machine's sources, packages or hooks."""

    def __init__(self, root: Path, lines: Sequence[str]) -> None:
        tools.require("apt-get", "apt-cache", "apt-config")
        self.sources = lines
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
        output = self._run("apt-cache", "dumpavail", doing="read Debian's package lists")
        offered = re.findall(r"(?m)^Package: (\S+)\n(?:.+\n)*?Version: (\S+)$", output)
        return {
            name: version
            for name, version in sorted(offered)
            if name in versions and _is_later(version, versions[name])
        }

    def _run(self, *command: str, doing: str) -> str:
        remedy = "check the package names, the suite and the mirror"
        return tools.run(*command, doing=doing, remedy=remedy, env=self._env)


def security_updates(suite: str, mirror: str | None, versions: Mapping[str, str]) -> dict[str, str]:
    """Return the packages that have a security update to a later version than the given one."""
    rolling = suite in _ROLLING_SUITES
    with index(sources(suite, mirror)) if rolling else _security_index(suite, mirror) as found:
        return found.newer(versions)


def _url(mirror: str | None) -> str:
    return (mirror or os.environ.get(MIRROR_VARIABLE) or DEFAULT_MIRROR).rstrip("/")


@contextlib.contextmanager
def _security_index(suite: str, mirror: str | None) -> Iterator[Index]:
    """Mirrors keep the security suite beside the main archive or inside it, or not at all."""
    url = _url(mirror)
    places = dict.fromkeys((f"{url}-security", url, f"{DEFAULT_MIRROR}-security"))
    failures = ""
    for place in places:
        with contextlib.ExitStack() as stack:
            try:
                found = stack.enter_context(index([f"deb {place} {suite}-security main"]))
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
