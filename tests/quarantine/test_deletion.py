"""Deletion with undo, and its interaction with releases, searches and retention."""

import asyncio
import time

import pytest

from nbmilter.auth.principal import Principal
from nbmilter.quarantine.recipient_search import select_searched_recipients
from nbmilter.quarantine.retention import delete_expired_data
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage.quarantine.messages import NotQuarantinedError, ReleaseInProgressError
from nbmilter.storage.quarantine.trash import UNDO_PERIOD_SECONDS
from nbmilter.storage.schema import deleted_recipients
from tests.support.quarantine import JOBS, SALES, quarantine_message


@pytest.fixture
def service(store_settings, store):
    return QuarantineService(store_settings, store, Principal.for_administrator("postmaster"))


def list_ids(service, *, confirmed):
    page = service.search_messages("", confirmed=confirmed, order="newest", size=9)
    return [message.id for message in page.messages]


def test_deleted_message_is_hidden_and_restored_with_its_state(store, service):
    quarantine_id = quarantine_message(store, to=[SALES, JOBS])
    service.confirm_spam(quarantine_id, [SALES])
    service.delete_message(quarantine_id, [JOBS], deletion_id="first")
    assert list_ids(service, confirmed=True) == [quarantine_id]
    store.quarantine.remove_message(quarantine_id, [SALES])  # As a release does.
    assert list_ids(service, confirmed=True) == list_ids(service, confirmed=False) == []
    assert list(service.list_messages()) == [] and store.trash.count_messages() == 1
    assert store.digests.list_unnotified_messages(JOBS, time.time(), limit=9) == ([], 0)
    with pytest.raises(NotQuarantinedError):
        service.get_message(quarantine_id)
    (deleted,) = service.list_deleted_messages(deletion_id="first", size=9).messages
    service.restore_message(deleted)
    assert list_ids(service, confirmed=False) == [quarantine_id]
    assert service.get_message(quarantine_id).recipients == [JOBS]
    assert b"Buy now" in service.read_content(quarantine_id)


def test_retention_purges_after_the_undo_period(store_settings, store, service):
    ids = [quarantine_message(store, subject) for subject in "abc"]
    for quarantine_id in ids:
        service.delete_message(quarantine_id, deletion_id="all")
    first_page = service.list_deleted_messages(size=2)
    second_page = service.list_deleted_messages(size=2, after=first_page.next_cursor)
    assert [message.id for message in first_page.messages + second_page.messages] == ids[::-1]
    with store.database.begin_transaction() as connection:
        update = deleted_recipients.update().filter_by(held_id=ids[0])
        connection.execute(update.values(deleted_at=time.time() - UNDO_PERIOD_SECONDS - 60))
    asyncio.run(delete_expired_data(store_settings, store))
    assert [bool(store.quarantine.content.read(item)) for item in ids] == [False, True, True]
    assert store.quarantine.get_usage()[0] == 2


@pytest.mark.parametrize("deletion_id", ["", "restorable"])
def test_recipient_cannot_be_deleted_during_a_release(store, service, deletion_id):
    quarantine_id = quarantine_message(store, to=[SALES, JOBS])
    store.quarantine.acquire_lease(quarantine_id, [SALES])
    with pytest.raises(ReleaseInProgressError):
        service.delete_message(quarantine_id, deletion_id=deletion_id)
    service.delete_message(quarantine_id, [JOBS], deletion_id=deletion_id)
    assert service.get_message(quarantine_id).recipients == [SALES]


def test_search_selects_the_recipients_that_it_names(store):
    other = "jobs@example.net"
    quarantine_id = quarantine_message(store, "Sales offer", [SALES, JOBS, other])
    message = store.quarantine.get_message(quarantine_id)
    for text, expected_recipients in {
        "": [other, JOBS, SALES],
        "sales offer": [other, JOBS, SALES],
        "from:shop.example": [other, JOBS, SALES],
        "offer SALES@example.org": [SALES],
        "to:example.org": [JOBS, SALES],
        "jobs": [other, JOBS],
        "jobs to:example.net": [other],
        f"to:{SALES} to:{JOBS}": [JOBS, SALES],
    }.items():
        assert select_searched_recipients(message, text) == expected_recipients, text
