"""Finds shared schemas and prefixes that would reach data which is not theirs.

Places with `{instance}` never meet each other, since each holds a random id of a fixed length.
The spec cannot find the others, because only the secret URLs say which stores are on one server.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fleetspec.contract.layout import INSTANCE_ID_LENGTH
from fleetspec.contract.store_urls import Server
from fleetspec.spec.context import INSTANCE


class Place(NamedTuple):
    label: str
    tenant: str
    server: Server
    name: str  # the schema or the prefix, with the tenant filled in

    @property
    def is_redis(self) -> bool:
        return self.server.scheme.startswith("redis")

    @property
    def space(self) -> tuple[str, int, str]:
        """The scope in which its name is unique. Redis's channels span its databases."""
        host, port = self.server.host.rstrip("."), self.server.port
        return host, port, "" if self.is_redis else self.server.database


def find(places: Iterable[Place], among: Sequence[Place]) -> Iterator[str]:
    """Refuse each shared place that overlaps another tenant's, or an instance's own."""
    for place in places:
        if INSTANCE in place.name:
            continue
        others = (o for o in among if o.space == place.space and _overlap(place, o))
        if other := next(others, None):
            word = "prefix" if place.is_redis else "schema"
            yield (
                f"the store {place.label}: its shared {word} overlaps that of {other.label} on the "
                f'same server; give it a `{word}` of its own, such as "shared_{{tenant}}'
                f'{":" * place.is_redis}"'
            )


def _overlap(shared: Place, other: Place) -> bool:
    head, is_own, _ = other.name.partition(INSTANCE)
    if not is_own and other.tenant == shared.tenant:
        return False  # `shared: true` asks for this.
    if not shared.is_redis:
        return shared.name == other.name
    if not shared.name.startswith(head):
        return head.startswith(shared.name)
    rest = shared.name.removeprefix(head)[:INSTANCE_ID_LENGTH]
    return not is_own or bool(re.fullmatch("[0-9a-f]*", rest))
