"""The links in a service's reply, and what a model's reply is charged."""

import base64

import pytest

from tests.support import services

DOOR = "http://127.0.0.1:7411/billing"


def answer_with(monkeypatch, headers, body=b"{}"):
    def send(handler, *_):
        handler.send_response(200)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)

    monkeypatch.setattr(services._Handler, "_send", send)


def test_links_into_a_service_lead_through_the_gateway(gate, monkeypatch):
    api = f"{gate.service.url}/api"
    links = {
        f'<{api}/items?after=a%2Fb,c>; rel="next"': f'<{DOOR}/items?after=a%2Fb,c>; rel="next"',
        f'<{api}?page=1>; title="<{api}/x>"': f'<{DOOR}?page=1>; title="<{api}/x>"',
        "</api/items?page=9>; rel=last": f"<{DOOR}/items?page=9>; rel=last",
        "<?page=2>": f"<{DOOR}/items?page=2>",
        f"<{api}-docs>": f"<{api}-docs>",
        "<http://[broken>": "<http://[broken>",
    }
    places = ("Location", "Content-Location", "Operation-Location")
    answer_with(monkeypatch, {"Link": ", ".join(links)} | dict.fromkeys(places, f"{api}/jobs/1"))
    headers = gate.open("GET", "/billing/items").getresponse().headers
    assert headers["Link"] == ", ".join(links.values())
    assert {headers[name] for name in places} == {f"{DOOR}/jobs/1"}


@pytest.mark.parametrize(
    ("path", "kind", "reply", "tokens"),
    [
        ("/messages/count_tokens", "application/json", b'{"input_tokens": 150000}', 0),
        ("/messages", "application/json", b"{}", 1003),
        ("/audio/speech", "audio/mpeg", bytes(range(256)) * 400, 2003),
    ],
    ids=["count", "image", "audio"],
)
def test_a_tenant_is_not_charged_for_counts_or_for_media_as_text(
    gate, monkeypatch, path, kind, reply, tokens
):
    answer_with(monkeypatch, {"Content-Type": kind}, reply)
    request = {"image": base64.b64encode(bytes(2**20)).decode()}
    assert gate.open("POST", f"/model{path}", request).getresponse().read() == reply

    async def spent():
        return gate.host.ledger.tokens_today("sales")

    assert gate.scheduler.do(spent()) == tokens
