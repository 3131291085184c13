"""What each kind of token may do on each route."""

import json
import os
import subprocess
import sys
import time

import pytest

from fleetspec.api import routes
from fleetspec.contract import control
from fleetspec.policy import roles
from tests.support import browser, frameworks
from tests.support.live_fleet import token
from tests.support.shop import ROLES, create, document
from tests.support.waiting import eventually

NOBODY = "0" * 16
READERS = {"WEB", "CODER", "READER", "KIOSK", "VIEWER", "OPERATOR", "ADMIN"}
MANAGERS = {"WEB", "CODER", "MANAGER", "KIOSK", "OPERATOR", "ADMIN"}
ALLOWED = {
    "read": READERS,
    "manage": MANAGERS,
    "erase": MANAGERS - {"OPERATOR"},
    "mint": {"WEB", "CODER", "KIOSK"},
    "workspace": {"CODER", "ADMIN"},
}
KNOWN = {*READERS, *MANAGERS, "OLD", "OUTSIDER", "MINTED"}
STRANGERS = {"", "WRONG", "OTHER"}
BODIES = {"create": {"agent": "box", "size": "huge"}, "restore": {"checkpoint": "x"}}


def requests():
    """Yield each route's request, which changes nothing, and the tokens that may send it."""
    for route in routes.ROUTES:
        path = route.path.format(tenant="sales", id=NOBODY, checkpoint="x", session=NOBODY)
        allowed = ALLOWED[route.operation.permission]
        if route.operation.name == "tenant_usage":
            allowed = allowed - {"KIOSK"}
        yield (route.method, path, BODIES.get(route.operation.name)), allowed
    callers = {"WEB", "CODER", "KIOSK", "OPERATOR", "ADMIN"}
    yield ("GET", f"/v1/tenants/sales/instances/{NOBODY}/-/"), callers
    yield ("GET", f"/v1/tenants/sales/instances/{NOBODY}/ports/80/"), ALLOWED["workspace"]
    yield ("GET", "/v1/agents/sales/box/nobody/-/"), callers | {"OLD"}
    yield ("GET", "/v1/agents/sales/clerk/3/-/"), callers - {"KIOSK"} | {"OLD"}


def test_every_route_with_every_kind_of_token(fleet):
    minted = fleet.ok("POST", f"{create(fleet)}/tokens")["token"]

    def status(request, who):
        with fleet.open(*request, by=minted if who == "MINTED" else who) as reply:
            return reply.status if reply.status in (401, 403) else "let in"

    for request, allowed in requests():
        expected = {who: "let in" if who in allowed else 403 for who in KNOWN}
        expected |= dict.fromkeys(STRANGERS, 401)
        assert {who: status(request, who) for who in expected} == expected, request
    for who in KNOWN - {"MINTED"}:
        assert status(("GET", "/v1/openapi.json"), who) == "let in"
        assert status(("POST", routes.ORDER_PATH, {}), who) == (
            "let in" if who in ("VIEWER", "OPERATOR", "ADMIN", "OUTSIDER") else 403
        )
    assert fleet.ask("POST", routes.ORDER_PATH, {}, by="ADMIN").status == 404
    assert status(("GET", "/v1/openapi.json"), "") == 401


VIEWING = {"health", "status", "audit", "actions", "logs", "instances", "instance"}
VIEWING |= {"snapshots", "show", "search", "spending"}
ADMINISTERING = {"exec", "diff", "accept", "erasure", "erase_copies"}


def test_every_control_call_with_every_role(fleet):
    cut = {"id": "x", "members": ["sales/notes/x"]}
    body = {"instance": "sales/notes/x", "command": ["x"], "snapshot": "x", "old": "x", "new": "x"}
    body |= {"cut": cut, "here": ["sales/notes/x"], "to": 1.0, **cut}
    calls = [each.name for each in vars(control).values() if isinstance(each, control.Call)]
    for name in calls:
        least = 0 if name in VIEWING else 2 if name in ADMINISTERING else 1
        allowed = {role.upper() for role in ROLES[least:]} if name in roles.CALLS else set()
        if name in ("health", "status", "audit", "actions", "instances", "search", "spending"):
            allowed.add("OUTSIDER")
        path = routes.CONTROL_PATH.format(host="beta", call=name)
        given = {"instance": "sales/nobody"} if name == "wake" else body
        found = {
            w for w in KNOWN - {"MINTED"} if fleet.ask("POST", path, given, by=w).status != 403
        }
        assert found == allowed, name
    assert not roles.CALLS.keys() & {"reload", "close", "fence", "try_out", "approver", "resolve"}
    lifting = {"instance": "sales/notes/x", "release": True}
    path = routes.CONTROL_PATH.format(host="beta", call="quarantine")
    assert [fleet.ask("POST", path, lifting, by=w).status for w in ("OPERATOR", "ADMIN")] == [
        403,
        409,
    ]


def test_no_answer_shows_that_another_tenants_instance_exists(fleet):
    own = "/v1/tenants/other/instances"
    theirs = fleet.ok("POST", own, {"agent": "notes", "key": "ann"}, by="OTHER")["id"]
    hidden = create(fleet).rpartition("/")[2]
    for (method, path, *body), _ in requests():
        for tenant, who, existing in (
            ("sales", "CODER", theirs),
            ("other", "CODER", theirs),
            ("sales", "KIOSK", hidden),
        ):
            if NOBODY in path:
                paths = (
                    path.replace("sales", tenant).replace(NOBODY, i) for i in (NOBODY, existing)
                )
                absent, present = (fleet.ask(method, each, *body, by=who) for each in paths)
                assert (present.status, present.body) == (absent.status, absent.body), path
                assert absent.status in (401, 404) or "scope `workspace`" in str(absent.body)
    assert fleet.ok("GET", f"{own}/{theirs}", by="OTHER")["generation"] == 1


def test_a_minted_token_calls_one_instance_until_it_expires_or_its_parent_goes(fleet):
    path, other = create(fleet), fleet.ok("POST", "/instances", {"agent": "box"})["id"]
    minted = fleet.ok("POST", f"{path}/tokens")
    for host in fleet.hosts.values():
        reply = fleet.ask(
            "GET", f"{minted['path']}x?a=1&fleetspec_token={minted['token']}", by="", host=host
        )
        assert (reply.body["path"], reply.headers["Content-Security-Policy"]) == (
            "/x?a=1",
            "sandbox",
        )
        assert "Set-Cookie" not in reply.headers
    assert fleet.ask("GET", f"/instances/{other}/-/", by=minted["token"]).status == 403
    assert fleet.ask("GET", f"{minted['path']}?fleetspec_token={token('WEB')}", by="").status == 401
    prefix, claims, signature = minted["token"].split(".")
    other_claims = fleet.ok("POST", f"/instances/{other}/tokens")["token"].split(".")[1]
    assert claims != other_claims
    assert (
        fleet.ask("GET", f"/instances/{other}/-/", by=f"{prefix}.{other_claims}.{signature}").status
        == 401
    )

    def is_cut(stream):
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            stream.read()
        return True

    brief = fleet.ok("POST", f"{path}/tokens", {"lifetime": 1})
    assert is_cut(fleet.open("GET", f"{path}/-/ticks", by=brief["token"]))
    assert time.time() >= brief["expires"] - 0.1
    eventually(lambda: fleet.ask("GET", f"{path}/-/", by=brief["token"]).status == 401)
    stream, spec = fleet.open("GET", f"{path}/-/ticks", by=minted["token"]), document()
    spec["tenants"]["sales"]["clients"]["web"]["tokens"] = {"env": "NEXT"}
    fleet.apply(spec)
    assert is_cut(stream) and fleet.ask("GET", f"{path}/-/", by=minted["token"]).status == 401


def test_a_client_over_its_rate_is_refused_and_no_other(start):
    spec = document(hosts=("alpha",))
    spec["tenants"]["sales"]["clients"]["reader"]["rate"] = 1
    fleet = start(spec)
    refusals = (fleet.ask("GET", "/usage", by="READER") for _ in range(100))
    refused = next(reply for reply in refusals if reply.status == 429)
    assert refused.headers["Retry-After"] and fleet.ask("GET", "/usage").status == 200


STREAMS = """async ([url, token]) => {
    const headers = {Authorization: `Bearer ${token}`, "Content-Type": "application/json"};
    const said = await (await fetch(url, {method: "POST", headers, body: "hello"})).json();
    const source = new EventSource(`${url}ticks?fleetspec_token=${token}`);
    const tick = await new Promise((got, failed) => {
        source.onmessage = got; source.onerror = failed;
    });
    source.close();
    const refused = await fetch(url, {headers: {Authorization: "Bearer fs1.x.y"}});
    return [said.notes, tick.data, refused.headers.get("Fleetspec-Refused")];
}"""


def test_a_page_on_another_origin_streams_with_a_minted_token(fleet):
    minted = fleet.ok("POST", f"{create(fleet)}/tokens")
    with browser.page() as page:
        page.goto(f"{fleet.hosts['beta'].url}/v1/health")
        seen = page.evaluate(STREAMS, [fleet.host.url + minted["path"], minted["token"]])
    assert seen == [["hello"], "tick", "unauthorized"]


def test_schemathesis_finds_no_answer_that_the_document_does_not_describe(single, tmp_path):
    instance = create(single).rpartition("/")[2]
    described = single.ok("GET", "/v1/openapi.json")
    (tmp_path / "openapi.json").write_text(json.dumps(described))
    # An erasure goes to ids of its own, so that the other routes keep their instance.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.tenant" = "sales"\n\n[[operations]]\nexclude-operation-id = "erase"\n'
        f'parameters = {{"path.id" = "{instance}"}}\n'
    )
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    checks += ",negative_data_rejection,ignored_auth,unsupported_method"
    command = [frameworks.python(), "-c", "from schemathesis.cli import schemathesis as s; s()"]
    command += ["run", "openapi.json", "--url", single.host.url, "--seed", "1", "--checks", checks]
    command += ["--max-examples", "5", "--phases", "coverage,fuzzing", "--no-color"]
    command += ["--exclude-operation-id", "stream_events", "--generation-database", "none"]
    command += ["--header", f"Authorization: Bearer {token('WEB')}"]
    env = os.environ | {"PYTHONPATH": str(frameworks.packages("schemathesis"))}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    sys.stdout.write(done.stdout + done.stderr)
    assert done.returncode == 0 and f"Tested: {len(routes.ROUTES) - 1}" in done.stdout
