"""Names, URLs and comparisons: what needs no server, and the errors that need one."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetspec.scheduler.stores import comparing, naming
from fleetspec.scheduler.stores.records import StoreError
from tests.stores.harness import refused, store
from tests.support.stores import OPERATOR_PASSWORD


@pytest.mark.parametrize(
    ("type", "place"),
    [
        *(("postgres", name) for name in ("public", "pg_x", "x" * 64, "a\0", "fleetspec_stage_x")),
        *(("redis", name) for name in ("a b", "a\n", "fleet", "fleetspec_stage_x")),
    ],
)
def test_unfit_places_are_refused(type, place):
    with refused("invalid", "memory: the "):
        naming.place(store(type, place=place))


@given(st.sampled_from(["postgres", "redis"]), st.text(":/@[]?#%=&,a1 \n"), st.text(":/@[]?#,a1"))
def test_no_url_gives_the_guest_or_an_error_the_operators_password(type, password, rest):
    url = f"{type}://operator:{OPERATOR_PASSWORD}{password}@{rest}"
    try:
        shown = naming.access(store(type, url), "mine").url
    except StoreError as error:
        shown = str(error)
    assert OPERATOR_PASSWORD not in shown


def test_the_guest_gets_the_address_and_the_tls_mode_alone():
    url = "postgresql://op:pw@[::1]:6543/a%20b?sslmode=require&sslrootcert=/etc/ca&password=pw\n"
    memory = store("postgres", url, instance="abc")
    access = naming.access(memory, "p/w")
    assert access.place == "memory_abc"
    assert access.url == (
        f"postgresql://{naming.user(memory)}:p%2Fw@[::1]:6543/a%20b"
        "?options=-csearch_path%3D%22memory_abc%22%2Cpublic&sslmode=verify-full"
        "&sslrootcert=%2Frun%2Ffleetspec%2Fauthorities%2Fmemory.pem"
    )


@pytest.mark.parametrize(
    ("url", "tls"),
    [
        ("postgresql://db/a", ("verify-full", "")),
        *((f"postgres://db/a?sslmode={m}", ("verify-full", "")) for m in ("", "allow", "require")),
        ("postgresql://db/a?sslmode=verify-ca&sslrootcert=/ca", ("verify-full", "/ca")),
        ("postgresql://db/a?sslrootcert=system", ("verify-full", "")),
        ("postgresql://db/a?sslmode=prefer", ("prefer", "")),
        ("postgresql://db/a?sslmode=disable", ("disable", "")),
        ("rediss://db?ssl_ca_certs=/ca", ("verify-full", "/ca")),
        ("rediss://db?ssl_cert_reqs=none&sslmode=prefer", ("prefer", "")),
        ("redis://db?sslmode=prefer", ("disable", "")),
        ("postgresql://db/a?sslmode=off", "is unknown"),
        ("redis://db", "in the clear"),
        ("redis://db?sslmode=require", "in the clear"),
        ("rediss://db?ssl_cert_reqs=none", "write sslmode=prefer"),
        ("rediss://db?sslmode=disable", "remove one"),
    ],
)
def test_only_a_written_mode_allows_less_than_a_checked_certificate(url, tls):
    memory = store("redis" if url.startswith("redis") else "postgres", url)
    if isinstance(tls, str):
        with refused("invalid", tls):
            naming.tls(memory)
    else:
        assert naming.tls(memory) == tls


def test_a_wrong_password_is_explained_and_not_shown(client, postgres, redis):
    for type, server in (("postgres", postgres), ("redis", redis)):
        url = server.url.replace(OPERATOR_PASSWORD, f"{OPERATOR_PASSWORD}-old")
        with refused("failed", "check the `url`"):
            client.url(store(type, url))


@given(st.lists(st.integers(0, 9)), st.lists(st.integers(0, 9)), st.sampled_from([0, 600_000]))
def test_a_comparison_counts_repeats_in_any_number_of_passes(before, after, count):
    def entries(numbers):
        return lambda: (
            comparing.Entry("n", "row", b"%d" % n, b"", lambda n=n: (str(n), {})) for n in numbers
        )

    found = comparing.compare(entries(before), entries(after), count, 3)
    added, removed = Counter(after) - Counter(before), Counter(before) - Counter(after)
    totals = [(added.total(), removed.total())] if added or removed else []
    assert [(tally.added, tally.removed) for tally in found.tallies] == totals
    assert len(found.changes) == min(3, (added + removed).total())
    assert len(found.changes) + found.omitted == (added + removed).total()
    assert all(int(c.name) in (added if c.change == "added" else removed) for c in found.changes)
