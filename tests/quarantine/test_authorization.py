"""QuarantineService limits every operation to the principal's recipients and domains."""

import asyncio

import pytest
from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.errors import NotFoundError, PermissionDeniedError
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage.quarantine.messages import NotQuarantinedError
from tests.support.quarantine import SALES, quarantine_message

OTHER_RECIPIENT = "office@example.net"
PRINCIPALS = {
    "recipient": Principal.for_recipient(SALES),
    "domain": Principal(name="api key", domains=frozenset({"example.org"})),
}
OPERATIONS = {
    "release": lambda service, *arguments: asyncio.run(service.release_message(*arguments)),
    "confirm": QuarantineService.confirm_spam,
    "delete": QuarantineService.delete_message,
}


@pytest.fixture(params=PRINCIPALS)
def service(request, store_settings, store, site):
    settings = replace(store_settings, proxy=site.settings.proxy)
    return QuarantineService(settings, store, PRINCIPALS[request.param])


def test_reads_omit_recipients_outside_the_scope(service, store):
    shared_id = quarantine_message(store, to=["Sales@Example.org", OTHER_RECIPIENT])
    quarantine_message(store, to=[OTHER_RECIPIENT])
    message = service.get_message(shared_id)
    assert message.recipients == list(service.get_recipient_states(message)) == [SALES]
    assert [item.address for item in message.envelope.recipients] == ["Sales@Example.org"]
    assert list(service.list_messages()) == [message]
    assert list(service.list_messages([OTHER_RECIPIENT])) == []
    assert service.list_recipient_messages(SALES, size=9)[0].messages == [message]
    assert service.list_recipient_messages(OTHER_RECIPIENT, size=9)[0].messages == []
    with pytest.raises(PermissionDeniedError):
        service.search_messages(OTHER_RECIPIENT, confirmed=False, order="newest", size=9)


def test_operations_outside_the_scope_raise_not_found(service, store, receiver):
    foreign_id = quarantine_message(store, to=[OTHER_RECIPIENT])
    shared_id = quarantine_message(store, to=[SALES, OTHER_RECIPIENT])
    messages_before = list(store.quarantine.iter_messages())
    reads = QuarantineService.get_message, QuarantineService.read_content
    for operation in (*reads, *OPERATIONS.values(), QuarantineService.undo_confirmation):
        with pytest.raises(NotQuarantinedError):
            operation(service, foreign_id)
    for operation in OPERATIONS.values():
        with pytest.raises(NotFoundError):
            operation(service, shared_id, [OTHER_RECIPIENT])
    assert list(store.quarantine.iter_messages()) == messages_before
    assert (receiver.messages, store.samples.list_events()) == ([], [])


def test_operations_default_to_the_recipients_in_the_scope(service, store, receiver, request):
    for name, operation in OPERATIONS.items():
        operation(service, quarantine_message(store, name, to=[SALES, OTHER_RECIPIENT]))
    assert store.review.search_for_recipient(SALES, size=9).messages == []
    assert len(store.review.search_for_recipient(OTHER_RECIPIENT, size=9).messages) == 3
    assert [message.recipients for message in receiver.messages] == [[f"<{SALES}>"]]
    events = [(event.label, event.state) for event in store.samples.list_events()]
    is_domain = PRINCIPALS[request.node.callspec.params["service"]].domains
    state = "personal" if is_domain else "pending"
    assert events == [("spam", state), ("ham", state)]
