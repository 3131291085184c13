"""Resolves the people who work with a token."""

from collections.abc import Mapping

from fleetspec.spec.context import Context, frozen
from fleetspec.spec.fleet import Operator


def resolve_operators(context: Context) -> Mapping[str, Operator]:
    document, report, operators = context.document, context.report, {}
    if document.operators and not (document.ingress or report.is_damaged("ingress")):
        report.add(("operators",), "the operators have no ingress to call; add `ingress`")
    for name, given in document.operators.items():
        at = ("operators", name)
        if not (given.token or report.is_damaged(*at)):
            report.add((*at, "token"), "the list of tokens is empty; give at least one")
        for tenant in given.tenants:
            context.expect(tenant, report.source.names("tenants"), "tenants", (*at, "tenants"))
        tokens = (context.secret_text(t, (*at, "token", n)) for n, t in enumerate(given.token))
        operators[name] = Operator(given.role, tuple(tokens), tuple(sorted(set(given.tenants))))
    return frozen(operators.items())
