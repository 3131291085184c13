import os
import re
import signal
import socket
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

os.environ.pop("FLEETSPEC_FLEET", None)
os.environ.pop("FLEETSPEC_ARTIFACTS", None)
os.environ["FLEETSPEC_NO_UPDATE_CHECK"] = "1"  # or `plan` would ask Debian's mirror
# A bucket client without a key asks a metadata service. This port refuses it, unless a test has a
# mock. The other variables would name a container's service, which is asked first.
_NO_METADATA = socket.socket()
_NO_METADATA.bind(("127.0.0.1", 0))
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ["AWS_METADATA_ENDPOINT"] = f"http://127.0.0.1:{_NO_METADATA.getsockname()[1]}"
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _refuse_example_hosts(event, arguments):
    """The specs of the tests name such hosts, so a missing stand-in would try to reach one."""
    if event == "socket.getaddrinfo" and re.search(r"\bexample(\.\w+)?\.?$", str(arguments[0])):
        pytest.fail(f"a test tried to look up {arguments[0]}; give it a stand-in")


sys.addaudithook(_refuse_example_hosts)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Makes the test build from nothing, and keeps what it builds out of the real cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fleetspec"
