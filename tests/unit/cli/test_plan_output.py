import subprocess
import sys

import pytest

from fleetspec.errors import UsageError
from fleetspec.planning import planfile

PLAN = planfile.Plan(
    kind="fleetspec-plan", format=1, fleet="tiny", spec="", groups=(), waves=(), hosts={}
)


@pytest.mark.parametrize("name", ["", "absent/plan", "file/plan", "x" * 300], ids=len)
def test_an_unwritable_path_is_refused_with_its_cause_and_a_remedy(tmp_path, name):
    (tmp_path / "file").touch()
    refusal = r"cannot write .* \(.+\); name another file"
    with pytest.raises(UsageError, match=refusal):
        planfile.write(PLAN, tmp_path / name)
    with pytest.raises(UsageError, match=refusal):
        planfile.require_writable(tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


@pytest.mark.parametrize("name", ["plan", "x" * 255], ids=len)
def test_checking_a_path_leaves_no_file_and_keeps_an_earlier_plan(tmp_path, name):
    path = tmp_path / name
    planfile.require_writable(path)
    assert not list(tmp_path.iterdir())
    planfile.write(PLAN, path)
    planfile.require_writable(path)
    assert list(tmp_path.iterdir()) == [path]
    assert planfile.read(path) == PLAN


def test_plan_refuses_a_directory_before_it_reads_the_fleet_or_asks_a_host(tmp_path):
    program = "from fleetspec.cli.main import main; main()"
    command = [sys.executable, "-c", program, "plan", "-f", tmp_path, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == f"cannot write {tmp_path} (Is a directory); name another file\n"
    assert done.returncode == 2
