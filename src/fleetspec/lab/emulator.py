"""The QEMU that emulates `vm` hosts: a private copy of the installed one, with a fault removed.

When a host's KVM injects an interrupt into a guest, QEMU's `helper_vmrun` delivers it, but also
stores its vector in `exception_index`. If QEMU leaves its CPU loop soon afterwards, it delivers
the interrupt again, even while the guest has interrupts off, and the guest hangs or dies. QEMU 7.2
to 11.1 do this, and no setting avoids it. Nothing else needs the store, so the copy skips it.
"""

import re
import shutil
from pathlib import Path

from fleetspec.contract.host import fingerprint
from fleetspec.images import cache

PROGRAM = "qemu-system-x86_64"
FAULT_REMAINS = (
    f"This build of {PROGRAM} can hang a guest, and the lab cannot correct it; "
    "to avoid that, install Debian 12's or 13's build"
)

# The case SVM_EVTINJ_TYPE_INTR of target/i386's svm_helper.c, as Debian compiles it.
_INJECTION = re.compile(
    rb"""
    \x41\x0f\xb6\xf4                        # vector = event_inj & 0xff
    \x44\x89\xab....                        # error_code = event_inj_err
    (?P<store>\x89\xb3....)                 # exception_index = vector
    \xc7\x83....\x00\x00\x00\x00            # exception_is_int = 0
    \x48\xc7\x83....\xff\xff\xff\xff        # exception_next_eip = -1
    \xf6\x05.....\x0f\x85....               # if logging is on, log
    \xba\x01\x00\x00\x00\x48\x89\xdf\xe8    # do_interrupt_x86_hardirq(env, vector, 1)
    """,
    re.VERBOSE | re.DOTALL,
)
_NO_OPERATION = b"\x90"


def corrected() -> Path | None:
    """Return the corrected program, or None if the installed build is not a known one."""
    installed = Path(shutil.which(PROGRAM) or PROGRAM).resolve()
    code = without_fault(installed.read_bytes())
    if code is None:
        return None

    def build(prefix: Path) -> None:
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / PROGRAM).write_bytes(code)
        (prefix / "bin" / PROGRAM).chmod(0o755)
        # QEMU looks for its firmware and its modules relative to its own path.
        for name in ("lib", "share"):
            (prefix / name).symlink_to(installed.parents[1] / name)

    recipe = (str(installed), cache.sha256(installed), _INJECTION.pattern.hex())
    return cache.entry("lab", f"qemu-{fingerprint(recipe)}", build) / "bin" / PROGRAM


def without_fault(code: bytes) -> bytes | None:
    """Return the program without the store, or None unless it is found exactly once."""
    places = [match.span("store") for match in _INJECTION.finditer(code)]
    if len(places) != 1:
        return None
    start, end = places[0]
    return code[:start] + _NO_OPERATION * (end - start) + code[end:]
