"""Freezes the current store format, at a release: `python -m tests.formats.freeze`.

It requires PostgreSQL, and never overwrites a frozen directory.
"""

import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from email import policy
from email.message import EmailMessage
from pathlib import Path

import msgspec

from nbmilter.config.root import Settings
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from nbmilter.storage.backup.file_format import encode_backup
from nbmilter.storage.backup.records import dump_store, load_records
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.migrations import FORMAT_VERSION
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model
from tests.support.formats import FORMATS_DIRECTORY
from tests.support.mail import make_ham, make_spam
from tests.support.postgresql import PostgreSQL
from tests.support.quarantine import JOBS, SALES, make_journal_entry
from tests.support.training import submit_messages


def read_contents(store):
    """Return everything that a user can query, as JSON values. The keys are frozen."""
    quarantined = list(store.quarantine.iter_messages())
    events = store.samples.list_events()
    messages = store.samples.content.read_messages([event.fingerprint for event in events])
    contents = {
        "teachings": events,
        "lesson messages": {key: messages[key].decode("latin-1") for key in sorted(messages)},
        "lesson totals": dict(sorted(store.samples.get_totals().items())),
        "held": quarantined,
        "held messages": [
            store.quarantine.read_content(message.id).decode("latin-1") for message in quarantined
        ],
        "held totals": [
            store.quarantine.get_usage()[0],
            sum(message.size for message in quarantined),
        ],
        "to review": {
            address: [
                message.id
                for message in store.review.search_for_recipient(address, size=9).messages
            ]
            for address in (SALES, JOBS)
        },
        "journal": list(store.journal.find_entries(JournalFilter(), limit=9).values()),
        "journal search": list(
            store.journal.find_entries(JournalFilter(f"grusse to:{SALES}"), limit=9)
        ),
        "actions by hour": [
            statistics.actions
            for statistics in store.journal.hourly_statistics.read_since(0).values()
        ],
        "watch marks": store.watch_checkpoints.load_all(),
    }
    return json.loads(msgspec.json.encode(contents))


def read_sqlite_schema(connection):
    """Return the DDL by object name, without FTS5's shadow tables."""
    query = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'"
    prefixes = tuple(f"{name}_" for (name,) in connection.execute(query))
    rows = connection.execute("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL")
    return {
        name: text
        for kind, name, text in rows
        if not (kind == "table" and name.startswith(prefixes) and "VIRTUAL" not in text)
    }


def _dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        schema = read_sqlite_schema(connection)
        lines = list(schema.values())
        for name in (name for name, text in schema.items() if text.startswith("CREATE TABLE")):
            columns = [row[1] for row in connection.execute(f"PRAGMA table_info({name})")]
            quoted = ", ".join(f'quote("{column}")' for column in columns)
            for row in connection.execute(f"SELECT {quoted} FROM {name}"):
                lines.append(f"INSERT INTO {name} VALUES ({', '.join(row)})")
    return "".join(f"{line};\n" for line in lines)


def _dump_postgresql(url):
    command = ["pg_dump", "--inserts", "--no-owner", url]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))


def _build_mime_message():
    message = EmailMessage(policy.SMTP)
    message["From"], message["To"], message["Cc"] = "Büro <office@partner.example>", SALES, JOBS
    message["Subject"], message["Message-ID"] = "Grüße und Tagesordnung", "<mime@partner.example>"
    message.set_content("Grüße!\n\nThe agenda is  attached.\n", charset="latin-1", cte="base64")
    html = '<p>Gr&uuml;&szlig;e! <a href="https://partner.example/a?b=1">The <b>agenda</b></a></p>'
    message.add_alternative(html, subtype="html")
    message.add_attachment(b"%PDF-1.7", "application", "pdf", filename="agenda.pdf")
    return message.as_bytes()


def _populate_store(settings, store):
    submit_messages(store, [make_ham(0), make_ham(1), _build_mime_message()], "ham")
    submit_messages(store, [make_spam(0), make_spam(1), make_spam(2)], "spam")
    store.samples.submit_correction(make_ham(1), "spam", submitter=SALES, source="dovecot")
    store.samples.submit_correction(make_spam(0), "ham", submitter=JOBS, source="digest")
    store.validation.mark_events_waiting(
        [t.id for t in store.samples.list_events(submitter=JOBS)], "spam missed would rise"
    )
    store.samples.forget_samples(
        fingerprint=TrainingSample.from_content(make_spam(2), "spam", "").fingerprint
    )
    refit_model(settings, store)
    recipients = [EnvelopeAddress.parse(f"<{address}> NOTIFY=NEVER") for address in (SALES, JOBS)]
    client = Client("192.0.2.7", 40177, "mail.shop.example", "shop.example")
    envelope = Envelope(
        EnvelopeAddress.parse("<bounce@shop.example>"), recipients, client, "4Zk1Qm2xLb"
    )
    verdict = {"score": 9.1, "reason": "reached the quarantine threshold"}
    quarantine_id = store.quarantine.add_message(
        make_spam(3),
        parse_message(make_spam(3)),
        envelope,
        listener="proxy",
        max_bytes=2**30,
        **verdict,
    )
    store.journal.append_entries(
        [
            make_journal_entry(subject="Grüße", recipients=SALES, score=0.2, verdict="ham"),
            make_journal_entry(
                action="quarantined", quarantine_id=quarantine_id, recipients=JOBS, **verdict
            ),
        ]
    )
    store.review.confirm_spam(store.quarantine.get_message(quarantine_id), [JOBS], by=JOBS)
    store.watch_checkpoints.save_all({"a directory": 1_767_225_600_000_000_000})


def main():
    output_directory = FORMATS_DIRECTORY / str(FORMAT_VERSION)
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as directory, PostgreSQL() as server:
        settings, url = Settings(state_dir=Path(directory)), server.create_database()
        store = open_store(settings)
        _populate_store(settings, store)
        postgresql_store = open_store(Settings(state_dir=Path(directory), store=url))
        load_records(postgresql_store, dump_store(store))
        (output_directory / "contents.json").write_text(
            json.dumps(read_contents(store), indent=1) + "\n"
        )
        (output_directory / "sqlite.sql").write_text(_dump_sqlite(store.database.sqlite_path))
        (output_directory / "postgresql.sql").write_text(_dump_postgresql(url))
        shutil.copytree(settings.state_dir / "quarantine/new", output_directory / "quarantine/new")
        backup = encode_backup(settings.model_path.read_bytes(), dump_store(store))
        (output_directory / "nbmilter.backup").write_bytes(b"".join(backup))
        store.close()
        postgresql_store.close()


if __name__ == "__main__":
    main()
