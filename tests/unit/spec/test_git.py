import os

import pytest

from fleetspec.spec.git import GitError, GitMissingError, run_git


@pytest.mark.parametrize("detach", [False, True])
def test_git_reads_its_input_and_its_output_can_be_cut_off(detach):
    assert run_git("stripspace", stdin=b"abcdef  \n", detach=detach) == b"abcdef\n"
    assert run_git("stripspace", stdin=b"abcdef\n", max_bytes=3, detach=detach) == b"abc"


def test_a_failure_carries_what_git_said(tmp_path):
    with pytest.raises(GitError, match="nowhere"):
        run_git("status", env={**os.environ, "GIT_DIR": str(tmp_path / "nowhere")})


def test_a_missing_git_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GitMissingError, match="install it"):
        run_git("status")
