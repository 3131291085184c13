"""Temporary keys from a real MinIO, given in the spec or by a mock of EC2's metadata service."""

import os
import re
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from aiohttp import web

from fleetspec.contract import control
from fleetspec.ssh.errors import RefusedError
from tests.native.test_backup_stores import error, proxy, serving  # noqa: F401 (a fixture)
from tests.support.buckets import minio, section, server  # noqa: F401 (fixtures)
from tests.support.stores import OPERATOR_PASSWORD, Minio

ROLES = "/latest/meta-data/iam/security-credentials/"


@pytest.fixture
def store(minio):  # noqa: F811
    return minio


def temporary_key(store):
    login = (
        "--aws-sigv4",
        "aws:amz:us-east-1:sts",
        "-u",
        f"{Minio.ACCESS_KEY}:{OPERATOR_PASSWORD}",
    )
    command = ["curl", "-qsSf", "--noproxy", "*", *login, store.url + "/"]
    answer = subprocess.check_output([*command, "-d", "Action=AssumeRole&Version=2011-06-15"])
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
    return [re.search(f"<{name}>(.*?)<", answer.decode())[1] for name in names]


@pytest.fixture(autouse=True)
def metadata(monkeypatch):
    """Stands in for the metadata service before any client exists. It speaks only IMDSv2."""
    mock = SimpleNamespace(asked=[], key=None, lasts=timedelta(hours=1))

    async def answer(request):
        mock.asked.append(request.path)
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return web.Response(text="session")
        if request.headers.get("X-aws-ec2-metadata-token") != "session":
            return web.Response(status=401)
        if mock.key is None:
            return web.Response(status=404)
        if request.path == ROLES:
            return web.Response(text="backup")
        key = dict(zip(("AccessKeyId", "SecretAccessKey", "Token"), mock.key, strict=True))
        return web.json_response(key | {"Expiration": (datetime.now(UTC) + mock.lasts).isoformat()})

    # Other variables could send the client to a container's metadata address, or to a proxy.
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with serving(answer) as url:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", url)
        yield mock


def with_role(store):
    return {"url": "s3://vault/some/where", "endpoint": store.url, "instance_role": True}


def with_token(backup):
    return backup | {"session_token": {"env": "TOKEN"}}


def assert_recovers(site):
    site.start()
    site.write("fact")
    site.back_up()
    site.recover()
    assert site.facts() == ["fact"]


def test_an_instance_role_serves_and_its_key_is_renewed(sites, store, metadata):
    site = sites(backup=with_role(store))
    with pytest.raises(RefusedError, match="no credentials from its instance role"):
        site.call("alpha", control.CHECK_BACKUP)
    metadata.key, metadata.lasts = ("lapsed", "planted", "planted"), timedelta(hours=-1)
    with pytest.raises(RefusedError, match="it says Invalid"):
        site.call("alpha", control.CHECK_BACKUP)
    metadata.key, metadata.lasts = temporary_key(store), timedelta(hours=1)
    assert_recovers(site)


def test_a_temporary_key_serves_once_an_apply_brings_its_token(sites, store, metadata):
    key_id, secret, token = temporary_key(store)
    secrets = {"ID": key_id, "KEY": secret, "TOKEN": "planted-wrong-token"}
    site = sites(backup=with_token(section(store)), secrets=secrets)
    with pytest.raises(RefusedError, match="it says Invalid") as refusal:
        site.call("alpha", control.CHECK_BACKUP)
    assert "planted" not in str(refusal.value)
    site.secrets["TOKEN"] = token
    site.prepare()
    assert_recovers(site)
    assert metadata.asked == []


def test_an_expired_token_is_named(sites, proxy):  # noqa: F811
    async def expired(_):
        return error(400, "ExpiredToken")

    proxy.answer = expired
    site = sites(backup=with_token(proxy.section), secrets={"TOKEN": "planted-old-token"})
    with pytest.raises(RefusedError, match=r"ExpiredToken; renew .*`backup\.session_token`"):
        site.call("alpha", control.CHECK_BACKUP)


def test_fixed_keys_never_fall_back_to_the_instance_role(sites, store, metadata):
    metadata.key = temporary_key(store)
    site = sites(backup=section(store), secrets={"KEY": "planted-wrong"})
    with pytest.raises(RefusedError, match="it says SignatureDoesNotMatch"):
        site.call("alpha", control.CHECK_BACKUP)
    site.secrets["ID"] = " "
    with pytest.raises(RefusedError, match=r"`backup\.access_key` is not one line"):
        site.prepare()
    assert metadata.asked == []
