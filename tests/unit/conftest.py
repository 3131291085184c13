import contextlib

import pytest

from fleetspec.images import apt
from tests.support.debian import Signer


@pytest.fixture(scope="session")
def signer(tmp_path_factory):
    with contextlib.closing(Signer(tmp_path_factory.mktemp("key"))) as made:
        yield made


@pytest.fixture(scope="session")
def default_mirror(signer, tmp_path_factory):
    return signer.mirror(tmp_path_factory.mktemp("mirror"))


@pytest.fixture(scope="module", autouse=True)
def local_debian_mirror(signer, default_mirror):
    """Writing a lock asks a mirror for package versions. Unit tests ask a local one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(apt.MIRROR_VARIABLE, default_mirror)
        patch.setenv("APT_CONFIG", str(signer.apt_config))
        yield
