"""The ingress beside nginx, its API among many instances, and its traffic on a vm lab host."""

import argparse
import json
import subprocess
import sys

from benchmarks import _traffic
from tests.support import shared_lab

PARTS = ("native", "lab")


def native():
    """It runs in a network namespace of its own, with the backend and both proxies."""
    command = ["unshare", "--net", sys.executable, "-m", "benchmarks._proxies"]
    return json.loads(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parts, figures = parser.parse_args().parts, {}
    if "native" in parts:
        figures |= native()
    if "lab" in parts:
        with shared_lab.running(1) as lab:
            figures |= _traffic.measure(_traffic.provision(lab))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
