"""The result headers that are added to a message, in SpamAssassin's format."""

from functools import lru_cache

from nbmilter import __version__
from nbmilter.checks.authentication_results import format_authentication_results
from nbmilter.enums import Classification
from nbmilter.filtering.scan_result import Rule
from nbmilter.mail.header_rewriting import AUTHENTICATION_RESULTS, Header
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.signed_results import SIGNED_RESULTS_HEADER, STATUS_PARAMETER, sign_results


@lru_cache(maxsize=1024)
def build_spam_headers(
    score: float,
    rule: Rule,
    classification: Classification,
    spam_threshold: float | None,
    *,
    is_shadow: bool = False,
    test_names: tuple[str, ...] = (),
) -> tuple[Header, ...]:
    """Return the headers to prepend. They contain no text from the message or the access lists."""
    is_spam = classification is Classification.SPAM
    tests = ",".join(test_names) or rule
    if classification is Classification.UNSURE:
        tests += ",UNSURE"
    status = (
        f"{'Yes' if is_spam else 'No'}, score={score:.1f} required={spam_threshold or 10.0:.1f} "
        f"tests={tests} autolearn=no version=nbmilter-{__version__}"
    )
    if rule is Rule.NOT_SCORED:
        status += " (not scored)"
    if is_shadow:
        return (("X-Nbmilter-Status", status),)
    headers: tuple[Header, ...] = ("X-Spam-Score", f"{score:.1f}"), ("X-Spam-Status", status)
    if score >= 1:
        headers += (("X-Spam-Level", "*" * int(score)),)
    return (*headers, ("X-Spam-Flag", "YES")) if is_spam else headers


def add_check_headers(
    headers: tuple[Header, ...],
    message: ParsedMessage,
    authserv_id: str,
    key: bytes,
    *,
    is_shadow: bool = False,
) -> tuple[Header, ...]:
    """Return `headers` with the check results of `message`, which differ for each message.

    Shadow mode adds no further header, so the signed results extend X-Nbmilter-Status.
    """
    if (results := message.check_results) is None or not headers:
        return headers
    signed_results = key and sign_results(results, message, key)
    if is_shadow:
        (name, status), *others = headers
        return ((name, f"{status}{STATUS_PARAMETER}{signed_results}"), *others) if key else headers
    headers += ((AUTHENTICATION_RESULTS, format_authentication_results(authserv_id, results)),)
    return (*headers, (SIGNED_RESULTS_HEADER, signed_results)) if signed_results else headers
