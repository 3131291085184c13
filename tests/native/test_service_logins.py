"""Plain headers, and OAuth against oauthlib's authorization server."""

import base64
import importlib
import json
import os
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import unquote_plus

import pytest

from fleetspec.scheduler.gateway import logins
from tests.support import frameworks
from tests.support.services import Service

CLIENT, SECRET, FIRST_REFRESH = "fleet:sales", "planted secret+/%", "planted-refresh-token"
READ = ("GET", "/billing/items")


class Handler(BaseHTTPRequestHandler):
    """The token endpoint, and an API that repeats the request's headers."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        url = self.server.url + self.path
        _, answer, status = self.server.oauth.create_token_response(url, "POST", body, self.headers)
        self.answer(status, answer)

    def do_GET(self):
        self.server.got.append(self.headers)
        url = self.server.url + self.path
        valid, _ = self.server.oauth.verify_request(url, "GET", None, dict(self.headers))
        self.answer(200 if valid else 401, json.dumps(dict(self.headers)))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.syspath_prepend(frameworks.packages("oauthlib"))
    oauth2 = importlib.import_module("oauthlib.oauth2")

    class Validator(oauth2.RequestValidator):
        def authenticate_client(self, request):
            login = [request.client_id, request.client_secret]
            if basic := request.headers.get("Authorization"):
                pair = base64.b64decode(basic.removeprefix("Basic ")).decode()
                login = [unquote_plus(part) for part in pair.split(":")]
            request.client = SimpleNamespace(client_id=login[0])
            return login == [CLIENT, SECRET]

        def validate_refresh_token(self, token, *_):
            return token == service.refresh_token

        def save_bearer_token(self, token, request):
            service.issued.append(request)
            service.valid.add(token["access_token"])
            service.refresh_token = token.get("refresh_token")

        def validate_bearer_token(self, token, *_):
            return token in service.valid

        validate_grant_type = validate_scopes = is_within_original_scope = lambda *_: True
        get_default_scopes = get_original_scopes = lambda *_: ["read"]

    with Service() as service:
        service.RequestHandlerClass, service.oauth = Handler, oauth2.Server(Validator(), 3600)
        service.issued, service.valid, service.refresh_token = [], set(), FIRST_REFRESH
        service.now = 1000.0
        monkeypatch.setattr(logins, "monotonic", lambda: service.now)
        yield service


def log_in(gate, provider, secret=SECRET, **keys):
    gate.secrets |= {"SECRET": secret, "REFRESH": FIRST_REFRESH}
    oauth = {"token_url": f"{provider.url}/token", "client_id": "fleet:{tenant}", **keys}
    oauth["client_secret"] = {"env": "SECRET"}
    gate.spec["services"]["billing"] = {"url": f"{provider.url}/api", "oauth": oauth}
    gate.apply()


def test_a_plain_header_is_sent_and_not_masked(gate, provider):
    log_in(gate, provider)
    gate.spec["services"]["billing"]["plain_headers"] = {"X-Account": "12345678-{tenant}"}
    gate.apply()
    _, echoed = gate.ask(*READ, None, {"x-account": "another", "X_Account": "another"})
    assert echoed["X-Account"] == "12345678-sales" and "another" not in echoed.values()


@pytest.mark.parametrize("client_auth", ["basic", "body"])
def test_a_token_is_shared_masked_and_renewed_before_it_expires(gate, provider, client_auth):
    keys = {"scope": ["read", "write"], "parameters": {"audience": "billing"}}
    log_in(gate, provider, client_auth=client_auth, **keys)
    for reply in [gate.begin(*READ) for _ in range(4)]:
        status, echoed = reply.result(30)
        assert status == 200 and set(echoed["Authorization"].removeprefix("Bearer ")) == {"*"}
    (request,) = provider.issued
    assert (request.scopes, request.audience) == (["read", "write"], "billing")
    assert ("Authorization" in request.headers) == (client_auth == "basic")
    provider.now += 3590
    assert gate.ask(*READ)[0] == 200
    assert provider.got[-1]["Authorization"] != provider.got[0]["Authorization"]


def test_a_replaced_refresh_token_outlasts_the_scheduler(gate, provider):
    log_in(gate, provider, refresh_token={"env": "REFRESH"})
    for _ in range(2):
        assert gate.ask(*READ)[0] == 200
        provider.now += 3600
    directory = gate.host.storage.refresh_tokens
    agent = gate.host.release.agents["sales", "clerk"]
    headers, _ = gate.scheduler.do(logins.Logins(directory).of(agent, "billing"))
    assert headers["Authorization"].removeprefix("Bearer ") in provider.valid
    assert len(provider.issued) == 3 and not os.stat(directory).st_mode & 0o077


def test_a_revoked_token_is_replaced_and_no_call_is_sent_twice(gate, provider):
    log_in(gate, provider)
    assert gate.ask(*READ)[0] == 200
    provider.valid.clear()
    assert [gate.ask(*READ)[0] for _ in range(2)] == [401, 401]
    provider.now += 10
    assert gate.ask(*READ)[0] == 200
    assert (len(provider.issued), len(provider.got)) == (2, 4)


def test_a_token_serves_until_it_expires_while_its_endpoint_fails(gate, provider):
    log_in(gate, provider, refresh_token={"env": "REFRESH"})
    assert gate.ask(*READ)[0] == 200
    provider.refresh_token = None
    provider.now += 3590
    assert gate.ask(*READ)[0] == 200
    provider.now += 10
    status, answer = gate.ask(*READ)
    assert status == 502 and "invalid_grant" in answer["error"]["message"]


def test_a_wrong_secret_is_named_and_the_action_fails_unsent(gate, provider, caplog):
    log_in(gate, provider, secret="planted-wrong-secret")
    status, answer = gate.ask("POST", "/billing/quotes/1", {"amount": 1})
    assert status == 502 and "401 (invalid_client)" in answer["error"]["message"]
    assert [action.state for action in gate.actions()] == ["failed"]
    assert "invalid_client" in caplog.text and "planted" not in caplog.text + str(answer)
