"""URLs and servers that `plan` reports and that a host refuses."""

import pytest

from fleetspec.contract import store_urls
from fleetspec.scheduler.stores import naming
from tests.stores.harness import refused, store
from tests.stores.test_unsafe_servers import planned
from tests.support.ports import free_port
from tests.support.stores import OPERATOR_PASSWORD, ChromaFront
from tests.support.tls import Authority


def verdicts(url, **options):
    plan = planned(url, **options)
    return " ".join(plan.refusals), " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("https://vectors.example", "has no password"),
        ("http://ann@127.0.0.1", "has no password"),
        ("http://:s3cret@vectors.example", "in the clear"),
        ("http://:s3cret@127.0.0.1?sslmode=verify-full", "in the clear"),
        ("https://:s3cret@vectors.example?sslmode=disable", "remove one"),
        ("https://:s3cret@vectors.example?tenant=a", "a parameter other than"),
        ("https://:s3cret%0A@vectors.example", "control character"),
        ("https://:s3cret@vectors.example/api/v2", "with no path"),
        ("https://:s3cret@vectors.example:port", "is not https://"),
        ("redis://:s3cret@vectors.example", "is not https://"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, words):
    with pytest.raises(store_urls.BadUrl, match=words) as caught:
        store_urls.tls("chroma", url)
    assert "s3cret" not in str(caught.value)


def test_each_store_has_a_fixed_port_and_its_url_names_no_server():
    url = f"https://:{OPERATOR_PASSWORD}@vectors.example"
    for name, port in {"vector_index": 8000, "vector_index_12": 8011, "memory_2": 9001}.items():
        own = store("chroma", url, name, instance="1a2b")
        access = naming.access(own, "pw")
        assert access.url == f"http://{naming.user(own)}:pw@100.127.255.253:{port}"
        assert access.place == "vectors_1a2b"
    with refused("invalid", "overlaps reserved names", "`database`"):
        naming.place(store("chroma", url, place="fleetspec_stage_logins"))


def test_a_server_that_ignores_the_password_is_refused(chroma, client, guests):
    url, before = chroma.url.replace("://", f"://:{OPERATOR_PASSWORD}@"), chroma.contents()
    assert "answers without a password" in verdicts(url)[0]
    with refused("invalid", "answers without a password"):
        guests(url)
    assert chroma.contents() == before


def test_a_bare_server_on_loopback_serves_a_fleet_of_one_host(chroma):
    assert verdicts(chroma.url) == ("", "")
    assert "an instance that moves" in verdicts(chroma.url, hosts=("alpha", "beta"))[0]


def test_a_token_works_and_a_wrong_one_is_named(front, guests):
    token = front.url.replace("operator:", ":")
    assert verdicts(token) == verdicts(front.url) == ("", "")
    assert guests(token).facts() == {}
    wrong = front.url.replace(OPERATOR_PASSWORD, "wrong")
    assert "refused the operator's login" in verdicts(wrong)[1]
    with refused("failed", "refused the operator's login"):
        guests(wrong)


def test_a_server_that_is_down_is_a_warning(guests):
    url = f"http://127.0.0.1:{free_port()}"
    refusals, warnings = verdicts(url)
    assert not refusals and "out of reach" in warnings
    with refused("unavailable", "out of reach"):
        guests(url)


def test_the_servers_certificate_is_checked(chroma, client, guests, tmp_path):
    with ChromaFront(chroma, Authority(tmp_path)) as secured:
        assert verdicts(secured.url) == ("", "")
        guest = guests(secured.url)
        guest.write("a")
        guest.restore(guest.capture())
        untrusted = secured.url.partition("?")[0]
        assert "certificate is refused" in verdicts(untrusted)[0]
        with refused("invalid", "certificate is refused"):
            guests(untrusted)
        guest.proxy.store = store("chroma", untrusted, instance=guest.store.instance)
        with refused("invalid", "certificate is refused"):
            client.fingerprints([guest.proxy.store])
        assert guest.ask("GET")[0] == 503
        assert guests(f"{untrusted}?sslmode=prefer").facts() == {}


def test_two_tenants_cannot_share_a_database(front):
    def refusals(name):
        places = {tenant: {"database": name, "shared": True} for tenant in ("sales", "legal")}
        return verdicts(front.url, places=places)[0]

    assert "its shared database overlaps that of memory of legal/clerk" in refusals("docs")
    assert refusals("docs_{tenant}") == ""
