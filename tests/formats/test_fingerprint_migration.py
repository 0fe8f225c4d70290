"""Samples of format 1 get today's fingerprints, so that training one again changes nothing."""

import sqlite3
import zlib
from contextlib import closing

import psycopg

from nbmilter.storage import open_store
from nbmilter.storage.training.sample_content import TrainingSample
from tests.support.formats import install_frozen_store
from tests.support.training import submit_messages

HEADERS = b"From: a@b.test\nMessage-ID: <%d@b.test>\nSubject: %b\n\n"
UNDECLARED = HEADERS % (1, b"Note") + b"La s\xe9ance est report\xe9e \xe0 mardi.\n"
PLAIN = HEADERS % (2, b"Offer") + b"Buy now.\n"
PADDED = HEADERS % (2, b"=?utf-8?B?T2ZmZXI==?=") + b"Buy now.\n"
TAGGED = b"X-Spam-Flag: YES\n" + HEADERS % (2, b"*****SPAM***** Offer") + b"Buy now.\n"


def get_fingerprint(content):
    return TrainingSample.from_content(content, "ham", "").fingerprint


def insert_old_samples(settings, samples):
    if settings.store:
        connection, placeholder = psycopg.connect(settings.store), "%s"
    else:
        connection, placeholder = sqlite3.connect(settings.state_dir / "store.sqlite"), "?"

    def execute(statement, *values):
        connection.execute(statement.replace("?", placeholder), values)

    with closing(connection):
        for fingerprint, content, label in samples:
            execute(
                "INSERT INTO lesson_messages VALUES (?, ?)", fingerprint, zlib.compress(content)
            )
            execute(
                "INSERT INTO teachings (time, identity, label, teacher, source, state, reason, "
                "subject, message_id, is_correction, is_sent, is_guarded, needs_receipt) VALUES "
                "(1, ?, ?, 'old', 'train', 'accepted', '', '', '', true, false, false, false)",
                fingerprint,
                label,
            )
            execute(
                "UPDATE teaching_totals SET value = value + 1 WHERE name = ?", f"accepted {label}"
            )
        connection.commit()


def test_changed_samples_are_rekeyed_and_merged(store_settings):
    install_frozen_store(store_settings)
    samples = [
        (get_fingerprint(PLAIN), UNDECLARED, "ham"),  # Its old key is another's new key.
        ("a" * 32, PADDED, "ham"),
        ("b" * 32, TAGGED, "spam"),
        ("c" * 32, PLAIN, "spam"),
    ]
    insert_old_samples(store_settings, samples)
    with closing(open_store(store_settings)) as store:
        events = sorted(store.samples.list_events(submitter="old"), key=lambda event: event.id)
        assert [(event.fingerprint, event.state) for event in events] == [
            (get_fingerprint(UNDECLARED), "accepted"),
            (get_fingerprint(PLAIN), "replaced"),
            (get_fingerprint(PLAIN), "accepted"),
            (get_fingerprint(PLAIN), "repeated"),
        ]
        keys = [*(key for key, _, _ in samples), get_fingerprint(UNDECLARED)]
        messages = store.samples.content.read_messages(keys)
        assert {key: get_fingerprint(content) for key, content in messages.items()} == {
            key: key for key in map(get_fingerprint, (PLAIN, UNDECLARED))
        }
        assert b"SPAM" not in messages[get_fingerprint(PLAIN)]
        assert "learned" not in submit_messages(store, [UNDECLARED], "ham")
        assert "learned" not in submit_messages(store, [PADDED], "spam")
        totals = store.samples.get_totals()
        for label in ("ham", "spam"):
            for state in ("accepted", "repeated", "replaced"):
                event_count = len(store.samples.list_events(label=label, states=[state]))
                assert totals.get(f"{state} {label}", 0) == event_count
