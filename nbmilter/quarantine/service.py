"""Operations on quarantined messages, authorized for a principal."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
lazy import asyncio

from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.enums import Action, Label
from nbmilter.errors import NotFoundError, UserError
from nbmilter.mail.spool import Content
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine.messages import (
    MAX_ALIASES_PER_QUERY,
    NotQuarantinedError,
    QuarantinedMessage,
    ReleaseInProgressError,
    normalize_recipient,
    restrict_recipients,
)
from nbmilter.storage.quarantine.review import (
    MessagePage,
    RecipientState,
    SortOrder,
    build_journal_entry,
)
from nbmilter.util.text import sanitize_text
lazy from nbmilter.quarantine.release import MessageReleaser, build_release_error
lazy from nbmilter.storage.training.sample_content import TrainingSample
lazy from nbmilter.training.service import TrainingService

log = logging.getLogger(__name__)


class QuarantineService:
    """A message outside the principal's scope raises NotQuarantinedError, as a missing one does.

    Access to a mailbox includes the mail for its aliases. Access to a domain includes no other.
    Returned messages list only the recipients in that scope. A `recipients` argument of None
    selects all of those. Every method blocks, except for `release_message`.
    """

    def __init__(self, settings: Settings, store: Store, principal: Principal) -> None:
        self._settings = settings
        self._store = store
        self._principal = principal

    def list_messages(self, recipients: Collection[str] = ()) -> Iterator[QuarantinedMessage]:
        """Yield the messages for any of `recipients`, or all if it is empty, oldest first."""
        addresses = set(map(normalize_recipient, recipients))
        for stored_message in self._store.quarantine.iter_messages():
            message = self._restrict_to_scope(stored_message)
            if message and (not addresses or self._select_addresses(message.recipients, addresses)):
                yield message

    def search_messages(
        self, text: str, *, confirmed: bool, order: SortOrder, after: int | None = None, size: int
    ) -> MessagePage:
        """For administrators only, because `text` is matched against all recipients."""
        self._principal.require_administrator()
        return self._store.review.search_messages(
            text, confirmed=confirmed, order=order, after=after, size=size
        )

    def list_recipient_messages(
        self, recipient: str, *, confirmed: bool = False, after: int | None = None, size: int
    ) -> tuple[MessagePage, Counter[bool]]:
        """Return one page, newest first, and the totals by whether `recipient` confirmed them."""
        address = normalize_recipient(recipient)
        if not self._principal.can_access_recipient(address):
            return MessagePage([], None), Counter()
        review = self._store.review
        aliases = self._select_addresses(review.list_addresses(), {address})[:MAX_ALIASES_PER_QUERY]
        page = review.search_for_recipient(
            address, confirmed=confirmed, after=after, size=size, aliases=aliases
        )
        messages = list(filter(None, map(self._restrict_to_scope, page.messages)))
        counts = review.count_for_recipients([address, *aliases])
        return MessagePage(messages, page.next_cursor), counts

    def get_message(self, quarantine_id: str) -> QuarantinedMessage:
        message = self._restrict_to_scope(self._store.quarantine.get_message(quarantine_id))
        if message is None:
            raise NotQuarantinedError(quarantine_id)
        return message

    def read_content(self, quarantine_id: str) -> Content:
        """Return the original bytes, whose headers may name other recipients."""
        return self._store.quarantine.read_content(self.get_message(quarantine_id).id)

    def get_recipient_states(self, message: QuarantinedMessage) -> dict[str, RecipientState]:
        all_states = self._store.review.get_recipient_states(message, self._settings.quarantine)
        states = {address: all_states[address] for address in self._select_accessible(all_states)}
        if not states:
            raise NotQuarantinedError(message.id)
        return states

    async def release_message(
        self,
        quarantine_id: str,
        recipients: Collection[str] | None = None,
        *,
        content: Content | None = None,
    ) -> list[str]:
        """Deliver the message once to each recipient, train it as ham, and return the addresses.

        Pass `content` if the message's file has been moved out of the quarantine. If UserError is
        raised, the message stays quarantined for the recipients that did not receive it.
        """
        quarantine = self._store.quarantine
        message = await asyncio.to_thread(self.get_message, quarantine_id)
        if content is None:
            content = await asyncio.to_thread(quarantine.read_content, message.id)
        await asyncio.to_thread(self._store.bypass_tokens.synchronize_key)
        addresses = _select_recipients(message, recipients)

        def record_release(address: str, queue_id: str) -> None:
            self._record_action(message, Action.RELEASE, [address], queue_id)

        releaser = MessageReleaser(self._settings, self._store)
        released, errors = await releaser.release_recipients(
            message, addresses, content, record_release
        )
        if released:
            try:
                await asyncio.to_thread(
                    self._submit_sample, message, content, released, is_spam=False
                )
            except UserError as error:
                log.warning("%s was released, but not learned: %s", message.id, error)
        if errors:
            raise build_release_error(message, released, errors)
        return released

    def confirm_spam(self, quarantine_id: str, recipients: Collection[str] | None = None) -> None:
        """Train the message as spam, and restart the retention period of `recipients`."""
        message = self.get_message(quarantine_id)
        addresses = _select_recipients(message, recipients)
        leases = self._store.quarantine.find_leased_recipients([message.id])
        if any((message.id, address) in leases for address in addresses):
            raise ReleaseInProgressError(message.id)
        content = self._store.quarantine.read_content(message.id)
        self._submit_sample(message, content, addresses, is_spam=True)
        self._store.review.confirm_spam(message, addresses, by=self._principal.name)

    def undo_confirmation(
        self, quarantine_id: str, recipients: Collection[str] | None = None, *, since: float = 0.0
    ) -> None:
        """Undo the confirmations from `since` on, and the principal's spam label."""
        message, principal = self.get_message(quarantine_id), self._principal
        addresses = _select_recipients(message, recipients)
        sample = TrainingSample.from_content(self.read_content(message.id), "spam", principal.name)
        TrainingService(self._settings, self._store, principal).undo_events(
            fingerprint=sample.fingerprint,
            label="spam",
            submitter=principal.name,
            source="confirm" if principal.is_administrator else "digest",
            since=since,
        )
        is_notified = not principal.is_administrator
        self._store.review.undo_confirmation(
            message, addresses, since=since, is_notified=is_notified, by=principal.name
        )

    def delete_message(
        self,
        quarantine_id: str,
        recipients: Collection[str] | None = None,
        *,
        deletion_id: str = "",
    ) -> None:
        """Delete the message for `recipients`, without training.

        With a `deletion_id`, it can be restored for UNDO_PERIOD_SECONDS.
        """
        message = self.get_message(quarantine_id)
        addresses = _select_recipients(message, recipients)
        if deletion_id:
            self._store.trash.add_recipients(message.id, addresses, deletion_id)
        else:
            self._store.quarantine.delete_unleased(message.id, addresses)
        self._record_action(message, Action.DELETE, addresses)

    def list_deleted_messages(
        self,
        *,
        quarantine_ids: Collection[str] | None = None,
        deletion_id: str | None = None,
        after: int | None = None,
        size: int,
    ) -> MessagePage:
        """Return one page of restorable messages, which list only their deleted recipients."""
        trash, addresses = self._store.trash, None
        if not self._principal.is_administrator:
            addresses = self._select_accessible(trash.list_addresses())[:MAX_ALIASES_PER_QUERY]
        messages, next_cursor = trash.find_messages(
            addresses=addresses,
            quarantine_ids=quarantine_ids,
            deletion_id=deletion_id,
            after=after,
            size=size,
        )
        messages = [restrict_recipients(message, message.recipients) for message in messages]
        return MessagePage(messages, next_cursor)

    def restore_message(self, message: QuarantinedMessage) -> None:
        """Undo the deletion of `message`, which is from `list_deleted_messages`."""
        addresses = self._select_accessible(message.recipients)
        if not (restored := self._store.trash.restore_recipients(message.id, addresses)):
            raise NotQuarantinedError(message.id)
        self._record_action(message, Action.RESTORE, restored)

    def purge_message(self, message: QuarantinedMessage) -> None:
        """Permanently delete `message`, which is from `list_deleted_messages`."""
        addresses = self._select_accessible(message.recipients)
        if not self._store.trash.purge_recipients(message.id, addresses):
            raise NotQuarantinedError(message.id)

    def _select_addresses(self, addresses: Collection[str], selected: set[str]) -> list[str]:
        """Return the `addresses` that are in `selected`, or whose mailbox is."""
        mailboxes = load_alias_resolver(self._settings).query_mailboxes(addresses)
        return [name for name in addresses if name in selected or mailboxes[name] in selected]

    def _select_accessible(self, addresses: Collection[str]) -> list[str]:
        can_access = self._principal.can_access_recipient
        if all(map(can_access, addresses)):
            return list(addresses)
        mailboxes = load_alias_resolver(self._settings).query_mailboxes(addresses)
        own_mailboxes = self._principal.recipients
        return [name for name in addresses if can_access(name) or mailboxes[name] in own_mailboxes]

    def _restrict_to_scope(self, message: QuarantinedMessage) -> QuarantinedMessage | None:
        """Return `message` without inaccessible recipients, or None if no recipient remains."""
        if self._principal.is_administrator:
            return message
        addresses = self._select_accessible(message.recipients)
        return restrict_recipients(message, addresses) if addresses else None

    def _submit_sample(
        self, message: QuarantinedMessage, content: Content, addresses: list[str], *, is_spam: bool
    ) -> None:
        service = TrainingService(self._settings, self._store, self._principal)
        label: Label = "spam" if is_spam else "ham"
        results = message.envelope.check_results
        if self._principal.domains:  # It must not change the scores of other domains' mail.
            service.submit_personal_correction(content, label, addresses, check_results=results)
            return
        if self._principal.is_administrator:
            source = "confirm" if is_spam else "release"
        else:
            source = "digest"  # Samples from this source are subject to batch validation.
        service.submit_correction(content, label, source=source, check_results=results)

    def _record_action(
        self, message: QuarantinedMessage, action: str, addresses: list[str], queue_id: str = ""
    ) -> None:
        entry = build_journal_entry(message, action, f"by {self._principal.name}", addresses)
        entry = replace(entry, queue_id=sanitize_text(queue_id))
        try:
            self._store.journal.append_entries([entry])
        except StoreError as error:
            log.warning("could not journal that %s was %s: %s", message.id, action, error)
        log.info("%s %s for <%s> %s", action, message.id, entry.recipients, entry.reason)


def describe_deny_entry(message: QuarantinedMessage) -> str:
    """Return a note that names the deny entry that quarantined `message`, or "" if none did."""
    if not message.reason.startswith("deny entry "):
        return ""
    entry = message.reason.partition(", ")[0].partition("; ")[0]
    return f"It was quarantined by the {entry}. Later mail is too, until that entry is removed."


def _select_recipients(
    message: QuarantinedMessage, recipients: Collection[str] | None
) -> list[str]:
    """Return `recipients` normalized. Raise NotFoundError for one that `message` does not list."""
    if recipients is None:
        return message.recipients
    addresses = sorted(set(map(normalize_recipient, recipients)))
    for address in addresses:
        if address not in message.recipients:
            raise NotFoundError(f"{message.id} is not quarantined for {address}")
    return addresses
