"""Outgoing mail, and inbound mail that reads like spam."""

import re
from email.utils import formatdate

from tests.support.mail import make_spam

USER = "ann@example.test"
CUSTOMER = "bob@customer.test"


def make_outgoing(message_id="<offer@example.test>", *headers, author=f"Ann Miller <{USER}>"):
    lines = [
        f"From: {author}",
        f"To: Bob <{CUSTOMER}>",
        f"Message-ID: {message_id}",
        *headers,
        "",
        f"Here is our offer {message_id}.",
        "",
    ]
    if not any(header.startswith("Date:") for header in headers):
        lines.insert(0, f"Date: {formatdate()}")
    return "\r\n".join(lines).encode()


def make_inbound(author=CUSTOMER, *, in_reply_to=None):
    headers = f"From: {author}\r\n"
    if in_reply_to:
        headers += f"In-Reply-To: {in_reply_to}\r\n"
    return headers.encode() + re.sub(rb"(?m)^From:.*\n", b"", make_spam(), count=1)
