import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.errors import UserError
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.quarantine import release as release_module
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine import messages
from tests.support.mail import get_header_values, make_gtube, strip_spam_headers
from tests.support.quarantine import sum_storage_bytes
from tests.support.training import quarantine_content

CONTENT = make_gtube() + b"." * 300_000 + b"\r\n"
ONE, TWO = "one@example.test", "two@example.test"
ADMINISTRATOR = Principal.for_administrator("admin")


@pytest.fixture
def quarantine_id(store):
    envelope = Envelope(
        EnvelopeAddress.parse("<a\udcff@client.test> SIZE=5 BODY=8BITMIME AUTH=<>"),
        [
            EnvelopeAddress.parse("<One@example.test> NOTIFY=NEVER"),
            EnvelopeAddress.parse(f"<{TWO}>"),
        ],
        Client("192.0.2.1"),
    )
    options = {"listener": "proxy", "score": 10, "reason": "\0", "max_bytes": 10**9}
    return store.quarantine.add_message(CONTENT, parse_message(CONTENT), envelope, **options)


@pytest.fixture
def create_service(store_settings, store, site):
    settings = replace(store_settings, proxy=site.settings.proxy)
    return lambda principal=ADMINISTRATOR: QuarantineService(settings, store, principal)


@pytest.fixture
def release(create_service, quarantine_id):
    return lambda: create_service().release_message(quarantine_id)


def test_release_delivers_the_original_bytes_and_envelope(release, receiver, store, quarantine_id):
    assert asyncio.run(release()) == [ONE, TWO]
    first, second = receiver.messages
    assert strip_spam_headers(first.content) == CONTENT
    assert get_header_values(first.content, "X-Spam-Flag") == []
    assert first.sender == "<a\udcff@client.test> BODY=8BITMIME"
    assert first.recipients + second.recipients == ["<One@example.test> NOTIFY=NEVER", f"<{TWO}>"]
    assert "ADDR=192.0.2.1" in first.xforward
    assert store.quarantine.get_usage() == (0, 0)
    assert store.quarantine.content.read(quarantine_id) is None
    assert store.samples.count_samples() == {"ham": 1, "spam": 0}


def test_concurrent_releases_deliver_once(release, receiver):
    async def release_concurrently():
        return await asyncio.gather(*(release() for _ in range(5)), return_exceptions=True)

    results = asyncio.run(release_concurrently())
    assert sum(isinstance(result, UserError) for result in results) == 4
    assert len(receiver.messages) == 2


def test_rejected_recipient_stays_quarantined_without_blocking_others(
    release, receiver, store, quarantine_id
):
    receiver.replies["RCPT TO:<One"] = "550 5.1.1 No such user"
    with pytest.raises(UserError, match=r"stays in the quarantine.*No such user"):
        asyncio.run(release())
    assert store.quarantine.get_message(quarantine_id).recipients == [ONE]
    receiver.replies.clear()
    assert asyncio.run(release()) == [ONE]
    assert len(receiver.messages) == 2


def test_release_with_postfix_down_changes_nothing(release, store, quarantine_id):
    with pytest.raises(UserError, match="can't connect"):
        asyncio.run(release())
    assert store.quarantine.read_content(quarantine_id)[:] == CONTENT
    assert store.quarantine.get_usage() == (1, sum_storage_bytes(store))
    assert store.samples.count_samples() == {"ham": 0, "spam": 0}


def test_lease_of_a_terminated_process_expires(
    release, receiver, store, quarantine_id, monkeypatch
):
    store.quarantine.acquire_lease(quarantine_id, [ONE, TWO])
    with pytest.raises(UserError, match="already being released"):
        asyncio.run(release())
    monkeypatch.setattr(messages, "LEASE_SECONDS", 0)
    assert asyncio.run(release()) == [ONE, TWO]


def test_release_starts_no_delivery_that_could_outlast_the_lease(
    release, receiver, store, quarantine_id, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: len(receiver.messages) * messages.LEASE_SECONDS)
    monkeypatch.setattr(release_module, "time", clock)
    with pytest.raises(UserError, match="too slow"):
        asyncio.run(release())
    assert (len(receiver.messages), store.quarantine.get_message(quarantine_id).recipients) == (
        1,
        [TWO],
    )
    assert asyncio.run(release()) == [TWO]


@pytest.fixture
def failing_removals(store, monkeypatch):
    """Return a list of errors, each of which one `remove_message` call raises."""
    errors, remove = [], store.quarantine.remove_message

    def remove_or_fail(*arguments):
        if errors:
            raise errors.pop()
        remove(*arguments)

    monkeypatch.setattr(store.quarantine, "remove_message", remove_or_fail)
    return errors


def test_release_retries_removal_after_a_database_error(release, receiver, store, failing_removals):
    failing_removals.append(StoreError("the database failed"))
    assert asyncio.run(release()) == [ONE, TWO]
    assert (len(receiver.messages), store.quarantine.get_usage()) == (2, (0, 0))


def test_removal_timeout_reports_the_delivery_and_keeps_the_lease(
    release, receiver, failing_removals, monkeypatch
):
    monkeypatch.setattr(release_module, "_REMOVAL_TIMEOUT_SECONDS", -1)
    failing_removals.append(StoreError("the database failed"))
    with pytest.raises(UserError, match=f"was delivered to {ONE}.*don't release it again"):
        asyncio.run(release())
    with pytest.raises(UserError, match="already being released"):
        asyncio.run(release())
    assert len(receiver.messages) == 1


def test_delete_for_one_recipient_keeps_the_other(create_service, store, quarantine_id):
    with pytest.raises(UserError, match="not quarantined for"):
        create_service().delete_message(quarantine_id, recipients=["three@example.test"])
    create_service().delete_message(quarantine_id, recipients=[ONE.upper()])
    assert store.quarantine.get_message(quarantine_id).recipients == [TWO]
    create_service().delete_message(quarantine_id)
    assert list(store.quarantine.iter_messages()) == []


def test_commands_sanitize_control_characters(site):
    content = make_gtube("=?utf-8?q?=1B]0;title=07_Gr=C3=B6=C3=9Fe?=") + b"\x1b[2Jcleared\r\n"
    quarantine_content(open_store(site.settings), content)
    (message,) = site.list_quarantined()
    # A mail client does this when it opens the Maildir.
    file = site.state_dir / "quarantine/new" / message["id"]
    file.rename(site.state_dir / "quarantine/cur" / f"{file.name}:2,S")
    for command in (["list"], ["show", message["id"]]):
        output = site.run("quarantine", *command).stdout
        assert "Größe" in output
        assert output.replace("\n", "").isprintable()
    assert site.run("quarantine", "show", "--raw", message["id"]).stdout == content.decode()
    result = site.run("quarantine", "delete", "../model", message["id"], check=False)
    assert "../model is not in the quarantine" in result.stderr
    assert site.list_quarantined() == []
