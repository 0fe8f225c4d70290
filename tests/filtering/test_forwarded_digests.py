import email
import email.policy
import textwrap
from email.message import EmailMessage
from types import SimpleNamespace

import pytest

from nbmilter.auth.tokens import TokenSigner, revoke_all_tokens
from nbmilter.classifier.model import Model, Score
from nbmilter.filtering.forwarded_digests import remove_digest
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import load_snapshot
from nbmilter.mail.parser import parse_message
from nbmilter.quarantine.digest_messages import compose_digest
from nbmilter.storage import open_store
from tests.support.site_mail import make_envelope

OWNER, HELP_DESK = "ann@northwind.example", "help@northwind.example"
BASE_URL = "https://mail.northwind.example"
NOTE = "Is any of this real?"


class LengthModel(Model):
    """Scores 10.0 for more features than a short note has."""

    def score_features(self, features, source=None, weights=None):
        return Score(0.0, 10.0 if len(features) > 150 else 1.0)


@pytest.fixture
def digest_site(make_settings, tmp_path):
    settings = make_settings(
        state_dir=str(tmp_path),
        digest={"sender": "quarantine@northwind.example", "domains": ["northwind.example"]},
        http={"base_url": BASE_URL},
    )
    store = open_store(settings)
    messages = [
        SimpleNamespace(
            id=f"1798909200.{number:012x}",
            subject=f"Cheap <pills> & Glück at shop{number}.example, offer{number * 7919}",
            author=f"Seller <seller{number}@spam.example>",
            quarantined_at=1798909200,
            score=9.5,
        )
        for number in range(50)
    ]
    content, _ = compose_digest(settings, TokenSigner(store), OWNER, messages)

    def scan_content(content, *recipients, **options):
        empty = Model.empty()
        model = LengthModel(empty.metadata, empty.vocabulary)
        model.is_ready = True
        scanner = Scanner(settings, model, load_snapshot(store, settings))
        return scanner.scan(make_envelope(*recipients, **options), content)

    digest = email.message_from_bytes(content, policy=email.policy.default)
    yield SimpleNamespace(digest=digest, scan=scan_content, store=store)
    store.close()


def forward_digest(digest, style, note=NOTE):
    message = EmailMessage()
    message["From"], message["Subject"] = OWNER, f"Fwd: {digest['Subject']}"
    text = digest.get_body(("plain",)).get_content()
    if style == "quoted":
        options = {"break_long_words": False, "break_on_hyphens": False}
        lines = (part for line in text.splitlines() for part in textwrap.wrap(line, 50, **options))
        message.set_content("\n> ".join([note, *lines]))
    elif style == "html":
        html = digest.get_body(("html",)).get_content()
        message.set_content(f"<p>{note}</p><blockquote>{html}</blockquote>", subtype="html")
    else:
        message.set_content(note)
        message.add_attachment(digest)
    return message.as_bytes()


@pytest.mark.parametrize("style", ["quoted", "html", "attached"])
def test_only_the_note_of_a_forwarded_digest_is_scored(digest_site, style):
    content = forward_digest(digest_site.digest, style)
    key = TokenSigner(digest_site.store).digest_key
    remainder = remove_digest(parse_message(content), key, OWNER, BASE_URL)
    assert (remainder.text.strip("> ·\n."), remainder.links) == (NOTE, [])
    result = digest_site.scan(content, HELP_DESK, client="10.0.0.5")
    assert (result.score, result.tests) == (1.0, ("BAYES", "DIGEST"))


def test_redirected_digest_is_delivered_to_its_recipient_only(digest_site):
    content = digest_site.digest.as_bytes()
    assert digest_site.scan(content, OWNER).score == 0.0
    assert digest_site.scan(content, OWNER, HELP_DESK).score == 10.0
    revoke_all_tokens(digest_site.store)
    assert digest_site.scan(content, OWNER).score == 10.0


def test_signatures_do_not_cover_other_content_or_a_forged_author(digest_site):
    digest, scan = digest_site.digest, digest_site.scan
    assert scan(forward_digest(digest, "quoted"), HELP_DESK).score == 10.0
    spam = " ".join(f"word{chr(97 + number % 26) * (number // 26 + 1)}" for number in range(200))
    assert scan(forward_digest(digest, "quoted", spam), OWNER).score == 10.0
    assert scan(forward_digest(digest, "quoted").replace(b"Cheap", b"Cheep"), OWNER).score == 10.0
