"""An unsafe spec is refused at its line, and the edit that the message names mends it."""

import json

import pytest

from fleetspec import spec
from fleetspec.spec.secrets import SecretError, resolve
from tests.support.command import CHECKOUT
from tests.support.specs import TEXT, desired, document, host, load, problems, run, write

EVERYTHING = (CHECKOUT / "tests" / "support" / "everything.yaml").read_text()
REDIS = '{type: redis, url: {env: REDIS}, prefix: "{instance}"}'
CHROMA = "{{type: chroma, url: {{env: CHROMA}}, database: {}}}"
COMMAND = "{{type: command, capture: [c, {0}], restore: [r, {0}], fingerprint: [f, {0}]{1}}}"
OWN = '"{instance}"'
INGRESS = "ingress: {port: 443, tls: {cert: {file: cert}, key: {file: key}}}"
PRICES = "prices: {vcpu_hour: 0.03}"
SERVICES = "services: [llm, tickets]"
TICKETS = '"https://tickets.example"'


def edited(old, new, text=EVERYTHING):
    assert text.count(old) == 1
    return text.replace(old, new)


def refusal(text, culprit):
    """The one problem, which must be on the line where `culprit` ends."""
    [(line, message)] = problems(text)
    assert line == text[: text.index(culprit) + len(culprit)].count("\n") + 1
    return message


@pytest.mark.parametrize(
    ("old", "unsafe", "words", "mended"),
    [
        ('"v_{instance}"', "common", "shared: true", "common, shared: true"),
        ('"v_{instance}"', '"v_{tenant}"', "shared: true", '"v_{tenant}", shared: true'),
        ('prefix: "{instance}"', 'prefix: "a:"', "shared: true", 'prefix: "a:", shared: true'),
        ('schema: "v_{instance}"', "shared: true", "remove `shared`", "shared: false"),
        ('"v_{instance}"', '"v_{instance}", shared: true', "remove `shared`", "v, shared: true"),
        (REDIS, COMMAND.format("x", ""), "shared: true", COMMAND.format("x", ", shared: true")),
        (REDIS, COMMAND.format(OWN, ""), "add erase", COMMAND.format(OWN, f", erase: [e, {OWN}]")),
        (REDIS, CHROMA.format("docs"), "shared: true", CHROMA.format("docs, shared: true")),
        (REDIS, CHROMA.format('"{instance}/x"'), "letters, digits", CHROMA.format(OWN)),
        (REDIS, CHROMA.format('"fleetspec_stage_{instance}"'), "reserved", CHROMA.format(OWN)),
        (REDIS, CHROMA.format(f"{OWN}, schema: v"), "takes no `schema`", CHROMA.format(OWN)),
        (", agents: [guide]", ", agents: []", "every agent of tours", ""),
        (", agents: [guide]", ", agents: null", "every agent of tours", ""),
        ("group: [east], ", "group: [], ", "every group", ""),
        ("tenants: [tours], ", "tenants: [], ", "every tenant", ""),
        (INGRESS, "ingress: {address: 0.0.0.0}", "add `tls`", "ingress: {address: '::1'}"),
        (
            INGRESS,
            "ingress: {address: '::'}",
            "insecure: true",
            "ingress: {address: '::', insecure: true}",
        ),
        (PRICES, "metrics: {address: 0.0.0.0}", "loopback", "metrics: {}"),
        (
            PRICES,
            "metrics: {address: 10.0.0.5}",
            "insecure: true",
            "metrics: {address: 10.0.0.5, insecure: true}",
        ),
        (TICKETS, "http://tickets.example", "https://", "http://t.example, insecure: true"),
        (TICKETS, "HTTP://127.0.0.1.example", "https://", "http://localhost:8000"),
        ('"https://llm.example"', "http://10.0.0.5", "https://", '"http://[::1]:8000"'),
        (
            "every: 1h}",
            "endpoint: 'http://s3.example'}",
            "insecure: true",
            "endpoint: 'http://s3.example', insecure: true}",
        ),
        (
            SERVICES,
            f"{SERVICES}\n        egress:\n        - a.example:443\n        - LLM.example.:443",
            "its service `llm`",
            f"{SERVICES}\n        egress: [llm.example:8443, '*.example:443']",
        ),
        (
            "snapshots: often",
            "egress: [tickets.example:443]",
            "tours/guide call its service `tickets`",
            "egress: []",
        ),
    ],
)
def test_it_is_refused_and_can_be_mended(old, unsafe, words, mended):
    assert words in refusal(edited(old, unsafe), unsafe)
    assert load(edited(old, mended)).name == "museum"


@pytest.mark.parametrize(
    ("url", "rule"),
    [
        ("https://192.0.2.7:8443/api", "192.0.2.7:8443"),
        ("https://[2001:db8::7]", "[2001:db8:0::7]:443"),
        ("https://{tenant}.example", "tours.example:443"),
    ],
)
def test_egress_to_a_service_is_found_in_any_spelling(url, rule):
    text = edited(SERVICES, f"{SERVICES}\n        egress: ['{rule}']", edited(TICKETS, f"'{url}'"))
    assert "its service `tickets`" in refusal(text, f"['{rule}']")


def test_a_plain_service_without_credentials_needs_no_consent():
    content = document(services={"docs": {"url": "http://docs.example"}})
    assert load(content).name == "shop"


@pytest.mark.parametrize(
    ("source", "what"),
    [
        ("{env: NEW}", "the key of the tenant tours"),
        ("{command: [cat, old]}", "the key of the tenant tours"),
        ("{env: KIOSK}", "a token of the client tours/kiosk"),
        ("{env: DESK}", "the token of the approver tours/curators/desk"),
        ("{env: HOOK}", "the webhook of the approvers tours/curators"),
        ("{env: TICKETS}", "tools"),
        ("{file: ./tours/../tours/llm}", "a credential of the service llm"),
        ("{env: PG}", "the store vector_index"),
        ("{env: ALERTS}", "the webhook for alerts"),
        ("{env: KEY}", "the backup's bucket"),
        ("{file: key}", "the ingress's private key"),
    ],
)
def test_no_agent_gets_an_operators_secret(source, what):
    text = edited("{TOKEN: {env: SWEEP}}", f"{{TOKEN: {source}}}")
    assert what in refusal(text, "{TOKEN:")


def test_no_agent_gets_another_tenants_key_or_a_registrys_password():
    content = document({"clerk": {"secrets": {"A": {"env": "OTHER"}, "B": {"env": "LOGIN"}}}})
    content["tenants"]["other"] = {"key": {"env": "OTHER"}}
    login = {"username": "me", "password": {"env": "LOGIN"}}
    content["images"]["app"] = {"oci": "registry.example/app:1", "registry": login}
    first, second = (message for _, message in problems(content))
    assert "tenant other" in first and "registry password" in second


def test_an_agent_may_have_the_ingresss_public_certificate():
    assert load(edited("{env: SWEEP}", "{file: cert}")).name == "museum"


def webhook_references(**more):
    notify = {"webhook": {"env": "URL"}, **more}
    layers = dict.fromkeys(("memory", "vector_index", "tools", "models"), "none")
    group = layers | {"prompts": {"type": "git", "url": {"env": "URL"}, **more}}
    approvers = {
        "ops": {"members": {"ann": {"public_key": "ssh-ed25519 AAAAkey"}}, "notify": notify}
    }
    fleet = load(
        document(
            {"clerk": {"consistency_group": "g"}},
            tenant={"approvers": approvers},
            alerts=notify,
            consistency_groups={"g": group},
        )
    )
    [repository] = fleet.repositories.values()
    approver_secrets = fleet.tenants["sales"].approver_secrets
    return *fleet.alert_secrets.values(), repository.url, *approver_secrets.values()


def test_a_secret_url_needs_tls_loopback_or_consent(monkeypatch):
    for strict, lax in zip(webhook_references(), webhook_references(insecure=True), strict=True):
        monkeypatch.setenv("URL", "http://chat.example/hunter2")
        with pytest.raises(SecretError, match=r"fleet\.yaml:\d+: .*insecure: true") as caught:
            resolve(strict)
        assert "hunter2" not in str(caught.value)
        assert resolve(lax) == b"http://chat.example/hunter2"
        for url in ("https://chat.example/x", "http://127.0.0.1:9/x"):
            monkeypatch.setenv("URL", url)
            assert resolve(strict) == url.encode()


def test_metrics_listen_on_each_hosts_peer_address():
    metrics = {"address": "peer_address", "insecure": True}
    hosts = {"a": host("a", peer_address="10.0.0.1"), "b": host("b", address="fd00::2")}
    rendered = desired(document(hosts=hosts, metrics=metrics))
    assert [each.config.metrics.address for each in rendered.values()] == ["10.0.0.1", "fd00::2"]
    [(_, message)] = problems(document(metrics=metrics))
    assert "`peer_address` of alpha, which is a name" in message


def test_the_change_that_mends_an_unsafe_spec_can_be_reviewed(tmp_path):
    old = write(tmp_path / "old", TEXT + "metrics: {address: 0.0.0.0}\n")
    new = write(tmp_path / "new", TEXT + "metrics: {}\n")
    with pytest.raises(spec.SpecError):
        spec.load(old)
    result = run("diff", "-f", new, "--against", old, "--json")
    assert result.returncode == 0
    assert [change["reasons"] for change in json.loads(result.stdout)["changes"]] == [["metrics"]]
    assert run("diff", "-f", old, "--against", new).returncode == 2
