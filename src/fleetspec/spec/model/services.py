"""The services that agents reach through the gateway."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from fleetspec.policy.intents import HOP_BY_HOP
from fleetspec.spec.model.base import REQUIRED, OneOrMany, Section, Table, setting
from fleetspec.spec.model.quantities import (
    Flag,
)
from fleetspec.spec.model.secret import Secret
from fleetspec.spec.model.words import (
    Header,
    Text,
    Url,
    matching,
)

HeaderValue = Annotated[
    str,
    matching(r"[!-~](?:[ -~]{0,1022}[!-~])?", "header value", "use one line of ASCII", echo=False),
]

_GRANT_FIELDS = {"grant_type", "client_id", "client_secret", "refresh_token", "scope"}
_CREDENTIAL_HEADERS = {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key"}


class OAuth(Section):
    """An OAuth 2 client. Hosts obtain its access tokens, and renew them before they expire.

    - Each host gets a token at its first call, and another within a minute of the expiry, or after
      five minutes if none is stated. After a 401 it gets one for a later call, at most every 10 s.
      It never repeats the refused call.
    - A call keeps the token that it began with, so an MCP stream that breaks after the expiry
      cannot be resumed.
    - If the host cannot get a token, the call is not sent. The agent gets a 502 with the cause,
      which the journal also has.
    - A host stores a refresh token that the server replaces, and uses it until the spec gives
      another. Hosts do not share it, and backups do not hold it. If each use revokes the last
      token, keep the service's agents on one host.
    - A consistency group's `mcp` store cannot use a service with `oauth`.
    """

    token_url: Url = setting(REQUIRED, "The token endpoint.")
    client_id: Text = setting(REQUIRED, "The client's id.")
    client_secret: Secret | None = setting(None, "The client's secret.")
    refresh_token: Secret | None = setting(
        None, "Use the refresh-token grant, in place of the client-credentials grant."
    )
    scope: OneOrMany[Text] = setting([], "The scopes to ask for.")
    parameters: Table[Header, Text] = setting(
        {}, "More fields of the token request, such as `audience` or `resource`."
    )
    client_auth: Literal["basic", "body"] = setting(
        "basic", "Send the id and the secret by HTTP Basic, or in the request's body."
    )

    @model_validator(mode="after")
    def _has_a_grant(self) -> Self:
        if not (self.client_secret or self.refresh_token):
            raise ValueError("has no way to get a token; give `client_secret` or `refresh_token`")
        if taken := sorted(_GRANT_FIELDS & self.parameters.keys()):
            raise ValueError(
                f"has `{taken[0]}` in `parameters`, but its other keys set that; remove it"
            )
        return self


class Service(Section):
    """A server that agents reach through the gateway, which adds its credentials.

    - Replies stream, and redirects are the client's to follow. Echoed credentials of 8 or more
      characters are masked, cookies are dropped, and the service's URLs in `Location`,
      `Content-Location`, `Operation-Location` and `Link` lead through the gateway.
    - Each action carries an `Idempotency-Key`: its id, or a hash of the client's own key and the
      instance.
    - For MCP, the gateway renews forgotten sessions, resumes broken streams and follows a redirect
      to a final slash. Standing streams and WebSockets are not passed on.
    - Model calls are charged the usage that the reply states in OpenAI's, Anthropic's, Gemini's,
      Bedrock's or Cohere's form. Otherwise four bytes count as a token, and a file as 1,000. Past
      the budget, calls get 429 until midnight UTC.
    """

    kind: Literal["http", "model", "mcp"] = setting("http", "Its protocol.")
    url: Url = setting(REQUIRED, "Its base URL.")
    bearer: Secret | None = setting(None, "A bearer token.")
    oauth: OAuth | None = setting(None, "Replaces `bearer` for tokens that expire.")
    headers: Table[Header, Secret] = setting({}, "Other credentials, by header.")
    plain_headers: Table[Header, HeaderValue] = setting(
        {}, "Headers that are not secret, such as an API version. They are not masked in replies."
    )
    idempotency_header: Header = setting(
        "Idempotency-Key", "Carries the action's id, or a hash of the client's own key."
    )
    insecure: Flag = setting(False, "Allow credentials over http:// away from loopback.")

    @property
    def urls_with_credentials(self) -> dict[tuple[str, ...], str]:
        """The URLs that get a secret, by their keys."""
        if self.oauth:
            return {("url",): self.url, ("oauth", "token_url"): self.oauth.token_url}
        return {("url",): self.url} if self.bearer or self.headers else {}

    @model_validator(mode="after")
    def _sets_each_header_once(self) -> Self:
        taken = {name.lower() for name in (*self.headers, self.idempotency_header)}
        if self.oauth and (self.bearer or "authorization" in taken):
            raise ValueError("sets `Authorization` both by `oauth` and by a secret; keep one")
        for name in self.plain_headers:
            if name.lower() in _CREDENTIAL_HEADERS:
                raise ValueError(f"has the credential `{name}` in `plain_headers`; use `headers`")
            if name.lower() in {*taken, *HOP_BY_HOP, "accept-encoding"}:
                raise ValueError(
                    f"has `{name}` in `plain_headers`, but it is set already; remove it"
                )
            taken.add(name.lower())
        return self
