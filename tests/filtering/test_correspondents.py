import asyncio
import time

import pytest
from msgspec.structs import replace

from nbmilter.classifier.model import Model
from nbmilter.config.correspondents import CorrespondentSettings
from nbmilter.config.policy import DenyEntry
from nbmilter.config.root import Settings
from nbmilter.filtering import correspondents as snapshot_module
from nbmilter.filtering import reply_samples
from nbmilter.filtering.correspondent_recorder import CorrespondentRecorder
from nbmilter.filtering.correspondents import Correspondents
from nbmilter.filtering.directions import DirectionResolver
from nbmilter.filtering.scan_result import Rule
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import load_snapshot
from nbmilter.mail.correspondence import OutgoingMessage
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.quarantine.retention import delete_expired_data
from nbmilter.storage import open_store
from nbmilter.storage.backup.records import dump_store, load_records
from nbmilter.storage.database import StoreError
from tests.support.basics import wait_until
from tests.support.correspondents import CUSTOMER, USER, make_inbound, make_outgoing
from tests.support.mail import make_ham

DAY = 86_400
OFFER_ID = "<offer@example.test>"


@pytest.fixture
def settings(tmp_path):
    return Settings(
        state_dir=tmp_path / "site",
        domains=("example.test",),
        internal_networks=(),
    )


@pytest.fixture
def sqlite_store(settings):
    store = open_store(settings)
    yield store
    store.close()


def build_envelope(sender, *recipients, login=""):
    sender, *recipients = (EnvelopeAddress.parse(f"<{each}>") for each in (sender, *recipients))
    return Envelope(sender, recipients, Client("192.0.2.9", login=login))


def record_message(store, recipient=CUSTOMER, age=0):
    message = parse_message(make_outgoing())
    outgoing = OutgoingMessage.from_message(message, USER, [recipient], time.time() - age)
    store.correspondents.record_messages([outgoing])


def run_recorder(store, settings, content, envelope):
    async def record_and_stop():
        recorder = CorrespondentRecorder(store, DirectionResolver())
        recorder.start()
        recorder.record_outgoing(envelope, parse_message(content), {}, settings)
        await recorder.stop()

    asyncio.run(record_and_stop())
    return Correspondents().refresh(store, settings)


def scan_rule(store, settings, content, recipient=USER):
    envelope = build_envelope(CUSTOMER, recipient)
    scanner = Scanner(settings, Model.empty(), load_snapshot(store, settings))
    return scanner.scan(envelope, content).get_recipient_result(envelope.recipients[0]).rule


def test_login_records_external_recipients_only(sqlite_store, settings):
    envelope = build_envelope(USER, "Bob+x@Customer.test", "eve@example.test", login="ann")
    snapshot = run_recorder(sqlite_store, settings, make_outgoing(), envelope)
    assert snapshot.has_correspondent(USER, CUSTOMER)
    assert not snapshot.has_address("eve@example.test")
    assert snapshot.has_display_name("MILLER, Ann")
    assert not snapshot.has_display_name("Ann")
    assert not snapshot.has_display_name("")
    stored = b"".join(path.read_bytes() for path in settings.state_dir.glob("store.sqlite*"))
    assert b"customer" not in stored.lower()


@pytest.mark.parametrize(
    ("content", "sender", "login"),
    [
        (make_outgoing(), USER, ""),
        (make_outgoing(), "", "ann"),
        (make_outgoing(), "SRS0=a=b=c.test=d@example.test", "ann"),
        (make_outgoing(author="eve@elsewhere.test"), USER, "ann"),
        *(
            (make_outgoing(OFFER_ID, header), USER, "ann")
            for header in (
                "Auto-Submitted: auto-replied",
                "X-Autoreply: yes",
                "Precedence: bulk",
                "Subject: Automatic reply: Offer",
                "Content-Type: multipart/report; report-type=disposition-notification; boundary=b",
                f"Resent-From: {USER}",
                f"Delivered-To: {USER}",
            )
        ),
    ],
    ids=range(11),
)
def test_inbound_automatic_and_forwarded_mail_is_not_recorded(
    sqlite_store, settings, content, sender, login
):
    envelope = build_envelope(sender, CUSTOMER, login=login)
    assert not run_recorder(sqlite_store, settings, content, envelope).has_address(CUSTOMER)


def test_recorder_retries_after_a_storage_error(sqlite_store, settings, monkeypatch):
    monkeypatch.setattr("nbmilter.filtering.correspondent_recorder.RETRY_INTERVAL_SECONDS", 0.01)
    repository = sqlite_store.correspondents

    def fail_once(_):
        del repository.record_messages
        raise StoreError("the database is down")

    repository.record_messages = fail_once

    async def record_and_wait():
        recorder = CorrespondentRecorder(sqlite_store, DirectionResolver())
        recorder.start()
        envelope = build_envelope(USER, CUSTOMER, login="ann")
        recorder.record_outgoing(envelope, parse_message(make_outgoing()), {}, settings)
        await asyncio.to_thread(wait_until, repository.read_hashes, "the retry")
        await recorder.stop()

    asyncio.run(record_and_wait())
    assert Correspondents().refresh(sqlite_store, settings).has_address(CUSTOMER)


def test_snapshot_follows_additions_and_expiry(store, store_settings, monkeypatch):
    monkeypatch.setattr(snapshot_module, "MAX_RECENT_HASHES", 8)
    addresses, snapshot = [f"user{index}@host{index}.test" for index in range(5)], Correspondents()
    for address, age_days in zip(addresses, (400, 100, 0, 0, 0), strict=True):
        record_message(store, address, age_days * DAY)
        previous, snapshot = snapshot, snapshot.refresh(store, store_settings)
        assert snapshot.has_correspondent(USER, address)
        assert not previous.has_address(address)
    record_message(store, addresses[2], 400 * DAY)  # An older message does not shorten the expiry.
    snapshot = snapshot.refresh(store, store_settings)
    assert all(map(snapshot.has_address, addresses))
    assert snapshot.refresh(store, store_settings) is snapshot

    asyncio.run(delete_expired_data(store_settings, store))
    snapshot = snapshot.refresh(store, store_settings)
    assert [snapshot.has_correspondent(USER, each) for each in addresses] == [0, 1, 1, 1, 1]
    replies = [snapshot.has_sent_message(USER, each, [OFFER_ID[1:-1]]) for each in addresses]
    assert replies == [0, 0, 1, 1, 1]


def test_backup_keeps_correspondents(sqlite_store, store, store_settings):
    record_message(sqlite_store)
    load_records(store, dump_store(sqlite_store))
    assert Correspondents().refresh(store, store_settings).has_correspondent(USER, CUSTOMER)


def test_lookalike_domains(sqlite_store, settings):
    record_message(sqlite_store, "bob@mail.customer.com")
    snapshot = Correspondents().refresh(sqlite_store, settings)
    cyrillic = "cust\u043emer.com"
    for host in ("cust0mer.com", "a.custorner.com", cyrillic, cyrillic.encode("idna").decode()):
        assert snapshot.is_lookalike_domain(host), host
    for host in ("customer.com", "shop.Customer.com", "other.com", ""):
        assert not snapshot.is_lookalike_domain(host), host


def test_verdict_needs_the_user_the_author_and_no_deny_entry(sqlite_store, settings):
    record_message(sqlite_store)
    reply = make_inbound(in_reply_to=OFFER_ID)
    references = f"References: <a@b.test>\r\n {OFFER_ID} <c@d.test>\r\n".encode() + make_inbound()
    assert scan_rule(sqlite_store, settings, reply, "Ann+sales@example.test") is Rule.REPLY
    assert scan_rule(sqlite_store, settings, references) is Rule.REPLY
    assert scan_rule(sqlite_store, settings, reply, "eve@example.test") is not Rule.REPLY
    two_authors = f"From: {CUSTOMER}\r\n".encode() + make_inbound("a@b.test", in_reply_to=OFFER_ID)
    assert scan_rule(sqlite_store, settings, two_authors) is not Rule.REPLY
    denying = replace(settings, deny=(DenyEntry(sender=CUSTOMER),))
    assert scan_rule(sqlite_store, denying, reply) is Rule.DENIED
    disabled = replace(settings, correspondents=CorrespondentSettings(enabled=False))
    assert scan_rule(sqlite_store, disabled, reply) is not Rule.REPLY


def test_reply_samples_are_batched_and_limited(sqlite_store, monkeypatch):
    monkeypatch.setattr(reply_samples, "WINDOW_SECONDS", 10**12)
    monkeypatch.setattr(reply_samples, "MAX_DAILY_SAMPLES_NEW_SITE", 3)
    sampler = reply_samples.ReplySampler(sqlite_store)

    def submit_replies(numbers, prefix=b""):
        for number in numbers:
            message = parse_message(prefix + make_ham(number))
            message.sender_address = f"{number // 2}@customer.test"
            sampler.add_reply(message, CUSTOMER)
        sampler.submit_due_samples()
        return len(sqlite_store.samples.list_events(source="reply", states=["pending"]))

    assert submit_replies([0], b"Auto-Submitted: auto-replied\r\n") == 0
    assert submit_replies([2, 3]) == 1  # One per author.
    assert submit_replies(range(4, 20)) == 1  # The window has had its submission.
    monkeypatch.setattr(reply_samples, "WINDOW_SECONDS", 1)
    assert submit_replies([]) == 3


def test_init_records_sent_folders(site, tmp_path):
    maildir = tmp_path / "vmail/example.test/ann/Maildir"
    messages = {
        "": make_outgoing("<0@example.test>", "Cc: inbox@other.test"),
        ".Sent": make_outgoing(OFFER_ID, 'Cc: "Doe, J" <cc@other.test>', "Bcc: bcc@other.test"),
        ".Sent Items": make_outgoing(
            "<1@example.test>", "Cc: old@other.test", "Date: Mon, 1 Jan 2001 00:00:00 +0000"
        ),
    }
    for folder, content in messages.items():
        for name in ("cur", "new", "tmp"):
            (maildir / folder / name).mkdir(parents=True)
        (maildir / folder / "cur/1.host:2,S").write_bytes(content)
    site.run("init", "--yes", tmp_path / "vmail")
    store = open_store(site.settings)
    snapshot = Correspondents().refresh(store, site.settings)
    assert scan_rule(store, site.settings, make_inbound(in_reply_to=OFFER_ID)) is Rule.REPLY
    store.close()
    names = [
        name
        for name in ("inbox", "cc", "bcc", "old")
        if snapshot.has_correspondent(USER, f"{name}@other.test")
    ]
    assert names == ["cc", "bcc"]
