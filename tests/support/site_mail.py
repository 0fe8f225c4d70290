"""Messages and envelopes for the tests of rules and of the site's named checks."""

import json

from click.testing import CliRunner

from nbmilter.cli import root_command
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress


def make_message(*headers, author="news@mail.shop.example", outcome=None, body="Hello"):
    """`outcome` is the SPF and DKIM result that the verifier "mx" reports for the From domain."""
    domain = author.rpartition("@")[2].rstrip(">")
    if outcome:
        results = f"spf={outcome} smtp.mailfrom={domain}; dkim={outcome} header.d={domain}"
        headers = (*headers, f"Authentication-Results: mx; {results}")
    return "\n".join((*headers, f"From: {author}", "", body, "")).encode()


def make_envelope(*recipients, client="203.0.113.9", sender="bounces@relay.example", login=""):
    addresses = list(map(EnvelopeAddress.parse, recipients or ["bob@northwind.example"]))
    return Envelope(EnvelopeAddress.parse(sender), addresses, Client(client, login=login))


def run_command(directory, arguments, content, **values):
    values |= {"state_dir": str(directory), "trusted_verifier": "mx"}
    (directory / "settings").write_text(json.dumps(values))
    (directory / "message.eml").write_bytes(content)
    paths = ["--config", str(directory / "settings"), str(directory / "message.eml")]
    return CliRunner().invoke(root_command, [*arguments, *paths], catch_exceptions=False).stdout
