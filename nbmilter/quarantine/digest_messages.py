"""Composes the mail that nbmilter sends: digests, the postmaster's summary, and fresh links."""

import time
from collections.abc import Callable, Mapping, Sequence
from email import policy
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from functools import cache

lazy from jinja2 import Environment
lazy from markupsafe import Markup

from nbmilter.auth.tokens import TokenPurpose, TokenSigner
from nbmilter.config.root import Settings
from nbmilter.filtering.forwarded_digests import sign_passage
from nbmilter.quarantine.digest_text import format_author, format_recipient, format_subject
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.util.templates import create_template_environment
from nbmilter.util.text import format_count

# Gmail clips a body of more than 102 KB. This limit applies after the transfer encoding.
MAX_BODY_BYTES = 95_000
_MAX_SUMMARY_RECIPIENTS = 1000


@cache
def _get_environment() -> Environment:
    environment = create_template_environment("nbmilter.quarantine")
    environment.filters.update(
        format_author=format_author,
        format_recipient=format_recipient,
        format_subject=format_subject,
    )
    return environment


def compose_digest(
    settings: Settings,
    signer: TokenSigner,
    address: str,
    messages: Sequence[QuarantinedMessage],
    total_count: int = 0,
) -> tuple[bytes, int]:
    """Return the digest, and the count of leading `messages` that fit in MAX_BODY_BYTES.

    `total_count` includes the unnotified messages beyond `messages`.
    """
    now = time.time()
    expires_at = min(
        settings.quarantine.compute_expiry_time(message.quarantined_at, now) for message in messages
    )

    def compose_prefix(count: int) -> EmailMessage:
        return _render_message(
            ["digest.txt", "digest.html"],
            str(settings.digest.sender),
            address,
            f"{format_count(count, 'message')} held as spam",
            messages=messages[:count],
            omitted_count=max(total_count, len(messages)) - count,
            expires_at=expires_at,
            **_build_link_variables(settings, signer, address),
        )

    return _fit_message(compose_prefix, len(messages))


def compose_link_message(settings: Settings, signer: TokenSigner, address: str) -> bytes:
    return _render_message(
        ["link.txt"],
        str(settings.digest.sender),
        address,
        "Your link to the spam quarantine",
        expires_at=time.time() + settings.digest.link_life,
        **_build_link_variables(settings, signer, address),
    ).as_bytes()


def compose_summary(
    settings: Settings,
    signer: TokenSigner,
    address: str,
    mailbox: str,
    *,
    messages: Sequence[QuarantinedMessage],
    total_count: int,
    counts_by_recipient: Mapping[str, int],
) -> bytes:
    """The summary has no token. Its passages are signed for `mailbox`, which reads `address`."""
    counts = sorted(counts_by_recipient.items(), key=lambda item: (-item[1], item[0]))

    def compose_prefix(count: int) -> EmailMessage:
        return _render_message(
            ["summary.txt"],
            get_summary_sender(settings, address),
            address,
            f"Summary: {format_count(total_count, 'message')} held as spam",
            messages=messages[:count],
            total_count=total_count,
            has_digests=bool(settings.digest.sender),
            recipient_count=len(counts),
            counts=counts[: min(count * 5, _MAX_SUMMARY_RECIPIENTS)],
            signed=_create_passage_signer(signer, mailbox),
        )

    return _fit_message(compose_prefix, max(len(messages), _MAX_SUMMARY_RECIPIENTS // 5))[0]


def get_summary_sender(settings: Settings, address: str) -> str:
    domain = address.rpartition("@")[2]
    is_site_domain = not settings.digest.summary_recipient and domain.isascii()
    return settings.digest.sender or (
        f"postmaster@{domain if is_site_domain else settings.effective_hostname}"
    )


def _fit_message(compose_prefix: Callable[[int], EmailMessage], count: int) -> tuple[bytes, int]:
    """Reduce `count`, to 1 at the least, until each body of the message fits in MAX_BODY_BYTES."""
    while True:
        message = compose_prefix(count)
        size = max(len(part.as_bytes()) for part in message.walk() if not part.is_multipart())
        if size <= MAX_BODY_BYTES or count == 1:
            return message.as_bytes(), count
        count = max(1, count * MAX_BODY_BYTES // size)


def _build_link_variables(
    settings: Settings, signer: TokenSigner, address: str
) -> dict[str, object]:
    return {
        "url": f"{settings.http.base_url}/my/",
        "token": signer.sign(TokenPurpose.RECIPIENT, address),
        "signed": _create_passage_signer(signer, address),
    }


def _create_passage_signer(signer: TokenSigner, address: str) -> Callable[..., str]:
    """Return the macro for `{% call signed() %}`, which appends the passage's signature."""

    def append_signature(caller: Callable[[], str]) -> str:
        passage = caller().rstrip()
        text = passage.striptags() if isinstance(passage, Markup) else passage
        return passage + f" {sign_passage(signer.digest_key, address, text)}"

    return append_signature


def _render_message(
    template_names: Sequence[str], sender: str, address: str, subject: str, /, **variables: object
) -> EmailMessage:
    """`template_names` has the plain text template, and optionally then the HTML template."""
    message = EmailMessage(policy.SMTP if address.isascii() else policy.SMTPUTF8)
    message["From"] = f"Spam quarantine <{sender}>"
    message["To"] = address
    message["Subject"] = subject
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=sender.rpartition("@")[2])
    message["Auto-Submitted"] = "auto-generated"
    message["X-Auto-Response-Suppress"] = "All"
    message["X-Nbmilter-Digest"] = "1"
    text, *pages = (
        _get_environment().get_template(name).render(variables, address=address)
        for name in template_names
    )
    message.set_content(text, cte="quoted-printable")
    for page in pages:
        message.add_alternative(page, subtype="html", cte="quoted-printable")
    return message
