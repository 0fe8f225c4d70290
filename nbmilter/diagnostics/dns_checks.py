"""Checks of the DNS resolver and of each DNS list."""

import asyncio
from contextlib import closing
from typing import Final

from nbmilter.checks.factory import CheckerFactory
from nbmilter.config.checks import CheckSettings
from nbmilter.diagnostics.finding import Finding

# Every resolver that reaches the DNS has an address for this name.
_PROBE_QUERY: Final = ("a.root-servers.net", "A")
_LIST_PROBLEMS = frozendict(
    temperror="does not answer",
    refused="refuses the queries of this resolver",
    invalid_answer="gives answers outside 127.0.0.0/8",
    self_test_failed="fails its RFC 5782 test entries",
)


def check_dns(settings: CheckSettings) -> list[Finding]:
    if not settings.enabled:
        return [Finding("ok", "dns", "sender checks are off")]
    return asyncio.run(_query_dns(settings))


async def _query_dns(settings: CheckSettings) -> list[Finding]:
    name = f"the resolver {settings.resolver}" if settings.resolver else "the system's resolver"
    with closing(CheckerFactory()) as factory:
        checker = factory.get_checker(settings)
        query = checker.resolver.start_query(_PROBE_QUERY)
        await asyncio.wait([query], timeout=settings.timeout)
        if not query.done() or not query.result().records:
            text = f"{name} does not resolve {_PROBE_QUERY[0]}, so senders can't be authenticated"
            fix = "Set `checks.resolver` to a recursive DNS server, or `checks.enabled` to false."
            findings = [Finding("warning", "dns", text, fix)]
        else:
            findings = [Finding("ok", "dns", f"{name} answers")]
        statuses = await checker.run_list_self_tests()
    for list_name, status in statuses.items():
        if status == "ok":
            findings.append(Finding("ok", "dns", f"the list {list_name} passes its test entries"))
        else:
            text = f"the list {list_name} {_LIST_PROBLEMS[status]}, and is ignored"
            fix = "Check its zone and key. Most lists refuse public resolvers: run your own."
            findings.append(Finding("problem", "dns", text, fix))
    return findings
