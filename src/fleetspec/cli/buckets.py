"""`fleetspec host forget-bucket`."""

from typing import Annotated

from fleetspec.cli import queries
from fleetspec.cli.options import HERE, FleetPath, Yes, argument
from fleetspec.contract import control, transit
from fleetspec.errors import UsageError


def forget_bucket(
    identity: Annotated[str, argument("ID", "The bucket's id, as `agent erase` prints it.")],
    yes: Yes = False,
    fleet: FleetPath = HERE,
) -> None:
    """Tell the hosts that an earlier backup bucket is empty, so that erasures stop listing it."""
    queries.confirm("Have you deleted all of the fleet's objects from that bucket?", yes)
    request = transit.EarlierBucket(identity=identity)
    answers = queries.ask_all(fleet, lambda client: client.call(control.FORGET_BUCKET, request))
    hosts = [name for name, knew in answers.results.items() if knew]
    for name in hosts:
        print(f"{name}: forgot the bucket")
    if not (hosts or answers.failures):
        raise UsageError(
            f"no host remembers a bucket with the id {identity[:40]!r}; "
            "give the id that `fleetspec agent erase` prints"
        )
    queries.end_with(answers.failures)
