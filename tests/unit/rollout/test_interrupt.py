import signal
import socket

import pytest

from tests.support import command


@pytest.mark.parametrize("name", ["plan", "apply", "verify"])
def test_ctrl_c_while_a_host_keeps_silent_ends_at_once_and_quietly(tmp_path, name):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        (tmp_path / "fleet.yaml").write_text(
            "version: 1\nname: quiet\nhosts:\n  one:\n    address: 127.0.0.1\n"
            f"    ssh: {{port: {silent.getsockname()[1]}}}\n"
            "    capacity: {vcpus: 1, memory: 1GiB, disk: 10GiB}\n"
        )
        process = command.start(name, cwd=tmp_path, env={"HOME": str(tmp_path)})
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            result = command.finish(process, timeout=10, check=False)
    assert (result.returncode, result.stderr.strip()) == (130, "")
