"""A store of one file for each instance."""

import os

import msgspec
import pytest

from tests.stores.harness import fresh, moved, paths, refused, store


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def files(data, **scripts):
    scripts = {
        "capture": 'cat "$0"',
        "restore": 'cat > "$0.new" && mv "$0.new" "$0"',
        "fingerprint": 'cksum < "$0"',
        "erase": 'rm -f "$0"',
    } | scripts
    commands = {k: ("sh", "-c", v, f"{data}/{{instance}}") for k, v in scripts.items() if v}
    return store("command", **commands)


def test_it_is_captured_in_the_pause_restored_forked_and_erased(client, data):
    memory, content = files(data), os.urandom(3 << 20)
    file = data / memory.instance
    file.write_bytes(content)
    before = client.capture([memory], after_fix=lambda: file.write_text("later"))
    assert client.lines(memory, before, before) == []
    tally, change = client.lines(memory, before, client.capture([memory]))
    assert "1 changed" in tally and before[memory.name].fingerprint[:16] in change
    (fork,) = moved([memory])
    for target in (memory, fork):
        client.restore([target], before)
        assert (data / target.instance).read_bytes() == content
    client.erase([fork])
    assert list(data.iterdir()) == [file]


def test_a_restore_that_would_fail_fails_in_rehearsal(client, data):
    memory = files(data, restore='echo wrong > "$0"')
    file = data / memory.instance
    file.write_text("live")
    captures = client.capture([memory])
    with refused("failed", "does not print what it did at the capture"):
        client.stage([memory], paths(captures), fresh())
    assert (list(data.iterdir()), file.read_text()) == ([file], "live")
    with refused("invalid", "no capture of it"):
        client.stage([memory], {}, fresh())
    with refused("invalid", "is of a command store"):
        client.stage([store("redis", "redis://127.0.0.1:1")], paths(captures), fresh())


def test_failures_name_the_command_and_hide_passwords(client, data):
    with refused("failed", "`capture` ended with status 3: at db://***@here no"):
        client.capture([files(data, capture=r"printf 'at db://me:pw@here\nno' >&2; exit 3")])
    with refused("unavailable", "status 75"):
        client.capture([files(data, capture="exit 75")])
    with refused("unavailable", "did not finish"):
        client.capture([files(data, capture="sleep 600")], seconds=0.1)
    with refused("failed", "`fingerprint` does not start"):
        client.fingerprints([store("command", fingerprint=(f"{data}/{{instance}}",))])
    with refused("invalid", "only some of its commands"):
        client.erase([msgspec.structs.replace(files(data), erase=("true",))])
