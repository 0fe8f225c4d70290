"""Journal searches, authorized for a principal."""

import re
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.auth.redaction import redact_reason
from nbmilter.storage import Store
from nbmilter.storage.journal.entries import JournalEntry, JournalFilter
from nbmilter.storage.search.matching import collect_page

# Addresses are joined with ", ", which a quoted local part may contain too.
_RECIPIENT = re.compile(r'(?:^|, )((?:"(?:\\.|[^"\\])*+"?|[^,"]|,(?! ))++)')


class JournalService:
    """A principal other than an administrator sees the entries for its domains. Blocks."""

    def __init__(self, store: Store, principal: Principal) -> None:
        self._journal = store.journal
        self._principal = principal

    def find_entries(
        self, journal_filter: JournalFilter, *, after: int | None = None, size: int
    ) -> tuple[list[JournalEntry], int | None]:
        """Return one page, newest first, and the next page's `after`."""
        if not self._principal.domains:
            self._principal.require_administrator()
        scoped_filter = replace_fields(journal_filter, recipient_domains=self._principal.domains)
        return collect_page(
            lambda below, limit: self._journal.find_entries(
                scoped_filter, limit=limit, below=below
            ),
            lambda entry: self._restrict_entry(entry, journal_filter),
            after=after,
            size=size,
        )

    def _restrict_entry(
        self, entry: JournalEntry, journal_filter: JournalFilter
    ) -> JournalEntry | None:
        principal = self._principal
        if principal.is_administrator:
            return entry
        addresses = filter(principal.can_access_recipient, _RECIPIENT.findall(entry.recipients))
        restricted = replace(
            entry, recipients=", ".join(addresses), reason=redact_reason(entry.reason, principal)
        )
        # Otherwise a search for another domain's recipient would reveal that it got the message.
        is_match = restricted == entry or journal_filter.matches_text(restricted)
        return restricted if restricted.recipients and is_match else None
