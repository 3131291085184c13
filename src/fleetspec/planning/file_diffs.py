"""The lines that an apply would change in a host's release. No secret is read."""

import difflib
import io
import tarfile
from collections.abc import Iterator

from fleetspec.contract import layout
from fleetspec.planning.hostsurvey import HostSurvey
from fleetspec.planning.release import MANIFEST, differences, is_secret
from fleetspec.planning.survey import Run
from fleetspec.ssh.errors import HostError, printable


def of_release(target: HostSurvey, run: Run) -> Iterator[str]:
    if not target.plan.switch:
        return
    has, wanted = target.observed.listing, target.release.listing
    paths = [
        path
        for path in differences(has, wanted)
        if not (is_secret(path) or path in (MANIFEST, layout.RELEASE_FILE))
    ]
    present = _read(target.name, [p for p in paths if has.get(p, "").startswith("f")], run)
    for path in paths:
        new = target.release.files.get(path, (b"",))[0]
        if diff := between(f"{layout.CURRENT}/{path}", present.get(path, b""), new):
            yield diff


def between(path: str, old: bytes, new: bytes) -> str:
    if b"\0" in old or b"\0" in new:
        return f"{path} is not text, so its lines are not shown"
    before, after = (content.decode(errors="replace").splitlines() for content in (old, new))
    return "\n".join(difflib.unified_diff(before, after, path, path, n=2, lineterm=""))


def _read(host: str, paths: list[str], run: Run) -> dict[str, bytes]:
    if not paths:
        return {}
    listed = b"".join(f"./{path}\0".encode() for path in paths)
    command = ["tar", "-cz", "--hard-dereference", "-C", f"{layout.CURRENT}/", "--null", "-T", "-"]
    result = run(command, stdin=listed)
    if result.status:
        raise HostError(host, f"cannot read its release ({printable(result.stderr)}); plan again")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as tar:
        files = ((member.name, tar.extractfile(member)) for member in tar)
        return {name.removeprefix("./"): file.read() for name, file in files if file}
