"""An edit to one host changes no other, whatever the two share."""

import pytest

from fleetspec.inventory.spec_files import SpecFile
from fleetspec.spec.reader import parse

BASE = "x-base: &base {ssh: {user: ops, port: 22}, group: web}\nx-ssh: &ssh {user: ops, port: 22}\n"
SHARING = {
    "alias": "a: {ssh: *ssh, group: web}\n  b: {ssh: *ssh}",
    "anchor": "a: {ssh: &own {user: ops, port: 22}, group: web}\n  b: {ssh: *own}",
    "aliased host": "a: *base\n  b: *base",
    "anchored host": "a: &a {ssh: {user: ops, port: 22}, group: web}\n  b: {<<: *a}",
    "inherited": "a: {<<: *base}\n  b: {<<: *base}",
    "inherited below": "a: {ssh: {<<: *ssh}, group: web}\n  b: {ssh: *ssh}",
    "overridden": "a: {<<: *base, ssh: {<<: *ssh, port: 2}, group: db}\n  b: *base",
}


def edited(path, text, edit):
    path.write_text(text)
    file = SpecFile(path)
    edit(file)
    file.save()
    return path.read_text()


def values(text):
    def plain(node):
        return {k: plain(v) for k, v in node.items()} if isinstance(node, dict) else node

    return plain(parse(text, "")[0])


@pytest.mark.parametrize("port", [None, "2222"], ids=["remove", "set"])
@pytest.mark.parametrize("sharing", SHARING)
def test_only_the_named_keys_change(tmp_path, sharing, port):
    def edit(file):
        file.remove(("hosts", "a", "group"))
        path = ("hosts", "a", "ssh", "port")
        file.set(path, port) if port else file.remove(path)

    text = f"{BASE}hosts:\n  {SHARING[sharing]}\n"
    wanted = values(text)
    wanted["hosts"]["a"] = {"ssh": {"user": "ops"} | ({"port": port} if port else {})}
    written = edited(tmp_path / "hosts.yaml", text, edit)
    assert values(written) == wanted
    assert written.startswith(BASE)


def test_comments_stay_with_a_host_that_gives_up_its_anchor(tmp_path):
    text = """\
hosts:
  a: &a
    group: web
    address: 192.0.2.1  # in the cellar
    ssh:
      user: ops  # has sudo
  # The spare.
  b:
    <<: *a
"""
    written = edited(tmp_path / "hosts.yaml", text, lambda f: f.remove(("hosts", "a", "group")))
    kept, _, spare = written.partition("  b:\n")
    assert kept == text.partition("  b:\n")[0].replace(" &a\n    group: web", "")
    assert "#" not in spare and values(written)["hosts"]["b"] == values(text)["hosts"]["b"]


@pytest.mark.parametrize(
    "after",
    ["    # Its key.\n    host_key: x\n", "\n  # The spare.\n  b: {}\n", "# The end.\n"],
    ids=["key", "host", "file"],
)
def test_the_comments_below_a_removed_key_stay(tmp_path, after):
    before = "hosts:\n  a:\n    address: 192.0.2.1\n"
    text = f"{before}    group: web  # for now\n{after}"
    written = edited(tmp_path / "hosts.yaml", text, lambda f: f.remove(("hosts", "a", "group")))
    assert written == before + after


def test_a_mapping_that_loses_its_only_key_is_left_empty(tmp_path):
    text = "hosts:\n  a:\n    ssh:\n      # Moved.\n      port: 2222\n  # The spare.\n  b: {}\n"
    path = ("hosts", "a", "ssh", "port")
    written = edited(tmp_path / "hosts.yaml", text, lambda file: file.remove(path))
    assert values(written) == {"hosts": {"a": {"ssh": {}}, "b": {}}}
    assert written.endswith("  # The spare.\n  b: {}\n")
