"""Finds the original of an inline forward among the mail that the reporting user received."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.enums import Action
from nbmilter.errors import NotFoundError
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.correspondence import parse_references
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.mail.spool import Content
from nbmilter.storage import Store
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.lookup import load_journal_message
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.storage.search.terms import normalize_words

_MAX_SEARCH_RESULTS = 200
_MAX_COMPARED_MESSAGES = 20
_MAX_QUERY_WORDS = 12
_MAX_QUERY_CHARACTERS = 500
_COMPARED_WORD_COUNT = 100
_MIN_QUOTED_FRACTION = 0.6
_FORWARD_PREFIX = re.compile(r"\s*\[?\w{1,12}\s?[:\uff1a]")  # Fwd:, FW:, WG:, TR: and so on.
_QUOTED_SUBJECT = re.compile(
    r"(?im)^[>* \t]{0,20}(?:subject|betreff|objet|asunto|oggetto|onderwerp|assunto) ?:(.*)"
)


class OriginalMessage(NamedTuple):
    content: Content
    check_results: CheckResults | None = None
    is_quarantined: bool = False


class _Candidate(NamedTuple):
    message_id: str
    subject: str
    recipients: list[str]
    load: Callable[[], OriginalMessage | None]


class OriginalFinder:
    """Searches only the mail for `mailbox` and its aliases."""

    def __init__(self, settings: Settings, store: Store, mailbox: str) -> None:
        self._store = store
        self._mailbox = mailbox
        self._aliases = load_alias_resolver(settings)
        self._subject_tag = settings.subject_tag or ""

    def find_original(self, forward: ParsedMessage) -> OriginalMessage | None:
        return self._find_by_message_id(forward) or self._find_by_quotation(forward)

    def _find_by_message_id(self, forward: ParsedMessage) -> OriginalMessage | None:
        # Earlier references are other messages of the thread.
        for message_id in parse_references(forward)[-1:]:
            if normalize_words(message_id) and len(message_id) < _MAX_QUERY_CHARACTERS:
                candidates = self._search_mail(
                    message_id, lambda each, key=message_id: each.message_id.strip("<>") == key
                )
                return next(candidates, None)
        return None

    def _find_by_quotation(self, forward: ParsedMessage) -> OriginalMessage | None:
        """Return the message of the same subject whose author and text `forward` quotes best."""
        subjects = [_FORWARD_PREFIX.sub("", forward.subject, count=1)]
        subjects += _QUOTED_SUBJECT.findall(forward.text)[:1]
        subject_keys = {self._normalize_subject(subject) for subject in subjects} - {""}
        quoted_text = f" {normalize_words(forward.text)} "
        best_match, best_fraction = None, 0.0
        for key in sorted(subject_keys):
            query = " ".join(key.split()[:_MAX_QUERY_WORDS])[:_MAX_QUERY_CHARACTERS]
            for original in self._search_mail(
                query, lambda each: self._normalize_subject(each.subject) in subject_keys
            ):
                fraction = _compute_quoted_fraction(parse_message(original.content), quoted_text)
                if fraction >= _MIN_QUOTED_FRACTION and fraction > best_fraction:
                    best_match, best_fraction = original, fraction
        return best_match

    def _normalize_subject(self, subject: str) -> str:
        return normalize_words(subject.strip().removeprefix(self._subject_tag.strip()))

    def _search_mail(self, query: str, is_match: Callable[..., bool]) -> Iterator[OriginalMessage]:
        # The first query finds the user's copy of a bulk mailing, and the second that of an alias.
        originals = (
            candidate.load()
            for text in (f"to:{self._mailbox} {query}", query)
            for candidate in self._list_candidates(text)
            if is_match(candidate)
            and self._mailbox in self._aliases.query_mailboxes(candidate.recipients).values()
        )
        return islice(filter(None, originals), _MAX_COMPARED_MESSAGES)

    def _list_candidates(self, text: str) -> Iterator[_Candidate]:
        entries = self._store.journal.find_entries(JournalFilter(text), limit=_MAX_SEARCH_RESULTS)
        for entry_id, entry in entries.items():
            if entry.action in (Action.DELIVER, Action.FLAG):
                load = partial(self._load_journal_copy, entry_id)
                yield _Candidate(
                    entry.message_id, entry.subject, entry.recipients.split(", "), load
                )
        for is_confirmed in (False, True):
            page = self._store.review.search_messages(
                text, confirmed=is_confirmed, order="newest", size=_MAX_SEARCH_RESULTS
            )
            for message in page.messages:
                load = partial(self._load_quarantined_message, message)
                yield _Candidate(message.message_id, message.subject, message.recipients, load)

    def _load_journal_copy(self, entry_id: int) -> OriginalMessage | None:
        with suppress(NotFoundError):  # It may just have expired.
            copy = load_journal_message(self._store, entry_id)
            if copy.content and copy.envelope:
                return OriginalMessage(copy.content, copy.envelope.check_results)
        return None

    def _load_quarantined_message(self, message: QuarantinedMessage) -> OriginalMessage | None:
        content = self._store.quarantine.content.read(message.id)
        return OriginalMessage(content, message.envelope.check_results, True) if content else None


def _compute_quoted_fraction(original: ParsedMessage, quoted_text: str) -> float:
    """Return the fraction of the first words of `original` that are quoted, or 0 if its author
    is not. `quoted_text` has normalized words, with a space at each end."""
    authors = map(normalize_words, (original.sender_address, original.sender_name))
    if not any(author and f" {author} " in quoted_text for author in authors):
        return 0.0
    words = set(normalize_words(original.text).split()[:_COMPARED_WORD_COUNT])
    return sum(f" {word} " in quoted_text for word in words) / len(words) if words else 1.0
