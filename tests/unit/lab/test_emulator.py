import pytest

from fleetspec.lab import emulator

# The same instructions as in QEMU, with made-up offsets.
BEFORE = bytes.fromhex("410fb6f4 4489ab0a000000")
STORE = bytes.fromhex("89b30a000000")
AFTER = bytes.fromhex(
    "c7830a00000000000000 48c7830a000000ffffffff f6050a00000002 0f850a000000 ba01000000 4889df e8"
)
FAULT = BEFORE + STORE + AFTER


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    program = tmp_path / "usr/bin" / emulator.PROGRAM
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    return program


def test_the_copy_lacks_only_the_store_and_follows_an_upgrade(install):
    for release in (b"7.2", b"10.0"):
        install.write_bytes(release + STORE + FAULT + STORE)
        copy = emulator.corrected()
        assert copy.read_bytes() == release + STORE + BEFORE + b"\x90" * 6 + AFTER + STORE
        assert install.read_bytes() == release + STORE + FAULT + STORE
        assert (copy.parents[1] / "share").readlink() == install.parents[1] / "share"


@pytest.mark.parametrize("code", [b"", BEFORE + STORE, FAULT + FAULT])
def test_an_unknown_build_is_not_changed(install, code):
    install.write_bytes(code)
    assert emulator.corrected() is None
