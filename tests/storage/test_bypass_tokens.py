import time

import pytest
from msgspec.structs import replace

from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.storage import Store, bypass_tokens


def make_envelope(sender="<a@client.test>", recipients=("<b@example.test>",)):
    return Envelope(
        EnvelopeAddress.parse(sender),
        [EnvelopeAddress.parse(recipient) for recipient in recipients],
    )


@pytest.fixture
def tokens(site):
    """Return BypassTokens with an unusable database, so any query fails the test."""
    (site.state_dir / "store.sqlite").mkdir(parents=True)
    return Store(site.settings).bypass_tokens


def test_token_is_valid_only_for_its_envelope(tokens):
    token = tokens.issue_token(make_envelope())
    assert tokens.verify_token(token, make_envelope())
    assert not tokens.verify_token(token, make_envelope(sender="<>"))
    assert not tokens.verify_token(token, make_envelope(recipients=["<c@example.test>"]))
    assert not tokens.verify_token(token, make_envelope(recipients=["<b@example.test>", "<c@d>"]))


def test_altered_or_expired_token_is_invalid(tokens, monkeypatch):
    token = tokens.issue_token(make_envelope())
    for altered in ("", "é", token[:-1], token + "0", "1" + token[1:], token[:12] + "0" * 64):
        assert not tokens.verify_token(altered, make_envelope())
    later = time.time() + bypass_tokens.TOKEN_TTL_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert not tokens.verify_token(token, make_envelope())


def test_truncated_key_file_validates_nothing_and_is_replaced(tokens, site):
    token = tokens.issue_token(make_envelope())
    key_path = site.state_dir / "bypass-token.key"
    key_path.write_bytes(b"")
    assert not tokens.verify_token(token, make_envelope())
    assert tokens.verify_token(tokens.issue_token(make_envelope()), make_envelope())
    assert key_path.stat().st_mode & 0o777 == 0o600


def test_hosts_share_a_key_only_through_postgresql(store, store_settings, tmp_path):
    (tmp_path / "second-host").mkdir()
    second_store = Store(replace(store_settings, state_dir=tmp_path / "second-host"))
    store.bypass_tokens.synchronize_key()
    second_store.bypass_tokens.synchronize_key()
    second_store.close()
    token = store.bypass_tokens.issue_token(make_envelope())
    assert (
        second_store.bypass_tokens.verify_token(token, make_envelope()) == store.database.is_shared
    )
