"""An ordinary container image, with no Python in it, from a registry that asks for a password."""

import pytest

from tests.support.lab_host import TOKEN

pytestmark = [pytest.mark.full, pytest.mark.needs("oci")]


def test_an_image_runs_with_its_own_command_environment_user_and_directory(lab, agents):
    boxed = agents("demo/boxed")
    seen = boxed.ask("/cgi-bin/self")
    assert (seen["uid"], seen["gid"], seen["token"]) == (1234, 1234, TOKEN)
    assert seen["greeting"] and seen["home"] != "/root"
    assert boxed.sh("which python3 python; ls removed.txt; true") == ""
    boxed.sh("cp /run/fleetspec/secrets/API_TOKEN /data/copy; touch /tmp/x; echo > /dev/stdout")
    boxed.sleep()
    assert boxed.sh("cat /data/copy; touch /etc/x || echo ' denied'") == f"{TOKEN} denied"
    assert "sha256:" in (lab.directory / "fleet.lock").read_text()


def test_its_workspace_has_its_user_and_sees_its_processes(lab, agents, tmp_path):
    boxed = agents("demo/boxed")
    boxed.ask("/cgi-bin/self")
    (tmp_path / "file").write_text("copied")
    lab.run("agent", "cp", tmp_path / "file", f"{boxed.name}:/data/")
    line = "cat /data/file -; stat -c ' %u' /data/file; cat /proc/[0-9]*/comm"
    said = lab.run("agent", "exec", boxed.name, "--", "sh", "-c", line, input=" in").stdout
    assert said.startswith("copied in 1234\n") and "busybox" in said
