"""`quarantine.max_size` limits the storage that is really used, recipient rows included."""

import pytest
import sqlalchemy as sql

from nbmilter.storage import Store
from nbmilter.storage.quarantine.messages import QuarantineFullError
from tests.support.quarantine import quarantine_message


def make_addresses(count, prefix="user"):
    return [f"{prefix}{number}@example.org" for number in range(count)]


def quarantine_for_recipients(store, addresses, **options):
    """The message itself stays tiny: its To header names one recipient."""
    return quarantine_message(store, to=addresses, to_header=addresses[0], **options)


def measure_disk_bytes(store):
    with store.database.connect() as connection:
        if store.database.is_shared:
            query = (
                "SELECT sum(pg_total_relation_size(oid)) FROM pg_class "
                "WHERE relkind = 'r' AND relname LIKE 'held%'"
            )
        else:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        database_bytes = int(connection.scalar(sql.text(query)))
    files = store.quarantine.content.list_files().values()
    return database_bytes + sum(path.stat().st_size for path in files)


@pytest.mark.parametrize(
    ("message_count", "recipient_count", "prefix"),
    [(5, 1000, "user"), (3, 1000, "long-local-part." * 4), (150, 1, "user")],
    ids=["many recipients", "long addresses", "many messages"],
)
def test_usage_is_close_to_the_storage_on_disk(store, message_count, recipient_count, prefix):
    initial_bytes = measure_disk_bytes(store)
    for _ in range(message_count):
        quarantine_for_recipients(store, make_addresses(recipient_count, prefix))
    disk_bytes, used_bytes = (
        measure_disk_bytes(store) - initial_bytes,
        store.quarantine.get_usage()[1],
    )
    print(f"{disk_bytes=} {used_bytes=}")
    assert 0.9 * disk_bytes < used_bytes < 4 * disk_bytes


def test_recipient_rows_fill_the_quarantine_until_they_are_removed(store):
    addresses = make_addresses(1000)
    first_id = quarantine_for_recipients(store, addresses, max_bytes=800_000)
    with pytest.raises(QuarantineFullError):
        quarantine_for_recipients(store, addresses, max_bytes=800_000)
    store.review.confirm_spam(store.quarantine.get_message(first_id), addresses, by="admin")
    store.quarantine.remove_message(first_id, addresses[:400])
    store.quarantine.remove_message(first_id, addresses[400:])
    assert store.quarantine.get_usage() == (0, 0)
    assert quarantine_for_recipients(store, addresses, max_bytes=800_000)


@pytest.mark.parametrize("first_operation", ["get_usage", "add", "remove"])
def test_total_that_counts_only_content_is_recounted(store, store_settings, first_operation):
    addresses = make_addresses(1000)
    ids = [quarantine_for_recipients(store, addresses) for _ in range(2)]
    message_bytes = store.quarantine.get_usage()[1] // 2
    with store.database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM held_totals")
        connection.exec_driver_sql(
            "INSERT INTO held_totals SELECT 1, count(*), sum(size) FROM held_messages"
        )
    reopened = Store(store_settings)
    if first_operation == "add":
        with pytest.raises(QuarantineFullError):
            quarantine_message(reopened, max_bytes=800_000)
    elif first_operation == "remove":
        reopened.quarantine.remove_message(ids.pop())
    assert reopened.quarantine.get_usage() == (len(ids), len(ids) * message_bytes)
    reopened.close()
