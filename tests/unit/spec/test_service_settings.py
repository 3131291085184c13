"""The spec's credentials for services, clients, approvers and the backup."""

import pytest

from fleetspec import spec
from fleetspec.spec.secrets import resolve
from tests.support.specs import desired, document, problems, write

SECRET = {"env": "SECRET"}
OAUTH = {"token_url": "https://login.example/token", "client_id": "id", "client_secret": SECRET}
LAYERS = dict.fromkeys(("memory", "vector_index", "prompts", "models"), "none")


def with_service(**keys):
    return document(services={"crm": {"url": "https://crm.example", **keys}})


def with_tools(**keys):
    group = LAYERS | {"tools": {"type": "mcp", "service": "crm"}}
    services = {"crm": {"kind": "mcp", "url": "https://crm.example", **keys}}
    agents = {"clerk": {"consistency_group": "g"}}
    return document(agents, services=services, consistency_groups={"g": group})


def with_backup(**keys):
    return document(backup={"url": "s3://vault/shop", **keys})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (with_service(plain_headers={"authorization": "hunter2"}), "use `headers`"),
        (with_service(plain_headers={"Host": "a"}), "set already"),
        (with_service(plain_headers={"X-A": "a"}, headers={"x-a": SECRET}), "set already"),
        (with_service(plain_headers={"X-A": "hunter2\nb"}), "one line of ASCII"),
        (with_service(oauth=OAUTH, bearer=SECRET), "keep one"),
        (with_service(oauth=OAUTH | {"client_secret": None}), "no way to get a token"),
        (with_service(oauth=OAUTH | {"parameters": {"client_secret": "hunter2"}}), "remove it"),
        (with_service(oauth=OAUTH | {"token_url": "http://login.example"}), "unencrypted"),
        (with_service(oauth=OAUTH, url="http://crm.example"), "unencrypted"),
        (with_tools(oauth=OAUTH), "a group cannot use `oauth`"),
        (with_backup(), "lacks credentials"),
        (with_backup(access_key=SECRET, session_token=SECRET), "lacks credentials"),
        (with_backup(instance_role=True, access_key=SECRET), "keep one"),
    ],
)
def test_credentials_that_cannot_work_are_refused(content, cause):
    ((_, message),) = problems(content)
    assert cause in message and "hunter2" not in message


def test_a_group_lists_tools_with_the_plain_headers():
    agent = desired(with_tools(plain_headers={"X-Team": "{tenant}"}))["alpha"].agents["sales/clerk"]
    assert agent.group.stores[0].plain_headers == (("X-Team", "sales"),)


@pytest.mark.parametrize("keys", [(), ("access_key", "secret_key", "session_token")])
def test_a_host_gets_the_backups_temporary_key_or_none(keys):
    given = {key: {"env": key} for key in keys} or {"instance_role": True}
    alpha = desired(with_backup(**given))["alpha"]
    assert tuple(alpha.secrets[path].source[0] for path in alpha.config.backup.key_files) == keys
    assert alpha.config.backup.instance_role == (not keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\r", "\r\n"])
def test_a_token_is_the_same_however_it_was_saved(tmp_path, encoding, ending):
    saved = {"file": "token"}
    (tmp_path / "token").write_bytes(f"the-token{ending}".encode(encoding))
    notify = {"webhook": saved, "format": "pagerduty", "routing_key": saved}
    tenant = {
        "clients": {"web": {"tokens": saved}},
        "approvers": {"operators": {"members": {"ann": {"token": saved}}, "notify": notify}},
        "services": {"crm": {"url": "https://crm.example", "bearer": saved}},
    }
    agents = {"clerk": {"services": ["crm"], "risk": "standard", "consistency_group": "g"}}
    group = LAYERS | {"tools": "none", "memory": {"type": "redis", "url": saved}}
    content = document(agents, tenant=tenant, ingress={}, consistency_groups={"g": group})
    sales = spec.load(write(tmp_path, content)).tenants["sales"]
    references = [*sales.clients["web"].tokens, *sales.approver_secrets.values()]
    references += sales.agents["clerk"].service_secrets.values()
    references += sales.agents["clerk"].group_secrets.values()
    assert [resolve(reference) for reference in references] == [b"the-token"] * 6
