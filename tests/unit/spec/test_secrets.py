"""References are resolved only when asked, and no failure shows a value."""

import pytest

from fleetspec import spec
from fleetspec.spec.secrets import SecretError, resolve
from tests.support.specs import document, write


def reference(directory, written):
    fleet = spec.load(write(directory, document({"clerk": {"secrets": {"A": written}}})))
    return fleet.tenants["sales"].agents["clerk"].secrets["A"]


@pytest.mark.parametrize("written", [{"env": "A"}, {"file": "a"}, {"command": ["cat", "a"]}])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_every_source_gives_the_same_bytes(tmp_path, monkeypatch, written, ending):
    monkeypatch.setenv("A", f" two\nlines {ending}")
    write(tmp_path, f" two\nlines {ending}", "a")
    assert resolve(reference(tmp_path, written)) == b" two\nlines "


def test_loading_runs_no_command_and_a_command_gets_no_shell(tmp_path):
    found = reference(tmp_path, {"command": ["sh", "-c", 'touch ran; echo "$0"', "$(id); *"]})
    assert not (tmp_path / "ran").exists()
    assert resolve(found) == b"$(id); *"


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"env": "NOT_SET_ANYWHERE"}, "is not set"),
        ({"file": "absent"}, "cannot be read"),
        ({"file": "/dev/null"}, "is empty"),
        ({"file": "/dev/zero"}, "is over 64KiB"),
        ({"command": ["./absent"]}, "cannot be run"),
        ({"command": ["sh", "-c", "echo hunter2; echo hunter2 >&2; exit 3"]}, "status 3"),
    ],
)
def test_a_failure_names_the_line_and_no_value(tmp_path, capfd, written, words):
    with pytest.raises(SecretError, match=rf"fleet\.yaml:\d+: .*{words}") as caught:
        resolve(reference(tmp_path, written))
    assert "hunter2" not in f"{caught.value}{capfd.readouterr()}"


def test_a_short_tenant_key_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SALES_KEY", "hunter2")
    [key] = spec.load(write(tmp_path, document())).tenants["sales"].keys
    with pytest.raises(SecretError, match="16 bytes"):
        resolve(key)
