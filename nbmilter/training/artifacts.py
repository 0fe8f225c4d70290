"""Detection of artifacts: traits that a mail store or another filter gave one label's samples.

Unrelated senders do not write the same subject prefix or footer. If many samples of one label
share such a trait and the other label lacks it, it was added after arrival. The model then
separates the labels by the trait, and its estimated error rates do not hold for arriving mail.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbmilter.mail.domains import get_organizational_domain
from nbmilter.mail.mime_scanner import iter_leaf_parts, scan_root_entity
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.storage import Store
from nbmilter.storage.training.label_events import LABELS, Label
from nbmilter.util.text import sanitize_text

MAX_EXAMINED_SAMPLES = 500  # Of each label.
MIN_SAMPLE_COUNT = 10
MIN_FRACTION = 0.3
MAX_OTHER_LABEL_FRACTION = 0.02
# Fewer sender domains may share a template.
MIN_DOMAIN_COUNT = 5
_PHRASE_WORD_COUNT = 5

_DIGITS = re.compile(r"\d+")
_TAG = r"[\[{(<][^\]})>]{1,40}[\]})>]|[^\w\s]{2,}+[^*#!+=~]{1,40}?[^\w\s]{2,}+"
_SUBJECT_PREFIX = re.compile(rf"{_TAG}|[^\s:]{{1,20}}:|[^\sa-z]{{3,20}}(?= )")
_SUBJECT_SUFFIX = re.compile(rf"(?:{_TAG})$")
_REPLY_PREFIXES = frozenset({"re:", "aw:", "sv:", "vs:", "antw:", "odp:", "res:", "r:"})

ARTIFACT_FIX = (
    "Arriving mail probably lacks this, so the model may misclassify it and the estimated error "
    "rates are too low. Undo those lessons with `nbmilter lessons undo`, and train on unmodified "
    "messages."
)


class _Trait(NamedTuple):
    description: str
    is_sender_text: bool  # Whether one sender's template could explain it.


class Artifact(NamedTuple):
    label: Label
    description: str
    sample_count: int
    examined_count: int

    def format_warning(self) -> str:
        return sanitize_text(
            f"{self.sample_count:,} of the newest {self.examined_count:,} {self.label} lessons "
            f"have {self.description}, and the other label's do not."
        )


def find_stored_artifacts(store: Store) -> list[Artifact]:
    """Return the artifacts in the newest accepted samples, except sent mail."""
    messages_by_label = {}
    for label in LABELS:
        events = store.samples.list_events(
            limit=MAX_EXAMINED_SAMPLES, label=label, states=["accepted"]
        )
        fingerprints = [event.fingerprint for event in events if not event.is_sent]
        contents = store.samples.content.read_messages(fingerprints).values()
        messages_by_label[label] = list(map(parse_message, contents))
    return find_artifacts(messages_by_label)


def find_artifacts(messages_by_label: Mapping[Label, Sequence[ParsedMessage]]) -> list[Artifact]:
    counts: dict[Label, Counter[_Trait]] = {label: Counter() for label in LABELS}
    domains: defaultdict[_Trait, set[str]] = defaultdict(set)
    for label, messages in messages_by_label.items():
        for message in messages:
            domain = get_organizational_domain(message.sender_address.rpartition("@")[2].lower())
            for trait in set(_iter_traits(message, label)):
                counts[label][trait] += 1
                domains[trait].add(domain)
    artifacts = []
    for label, other_label in zip(LABELS, reversed(LABELS), strict=True):
        total, other_total = len(messages_by_label[label]), len(messages_by_label[other_label])
        artifacts += [
            Artifact(label, trait.description, count, total)
            for trait, count in sorted(counts[label].items())
            if count >= max(MIN_SAMPLE_COUNT, MIN_FRACTION * total)
            and (trait.is_sender_text or other_total >= MIN_SAMPLE_COUNT)
            and counts[other_label][trait] <= MAX_OTHER_LABEL_FRACTION * other_total
            and (not trait.is_sender_text or len(domains[trait]) >= MIN_DOMAIN_COUNT)
        ]
    return artifacts


def _iter_traits(message: ParsedMessage, label: Label) -> Iterator[_Trait]:
    root = scan_root_entity(message.source, 0, len(message.source))
    parts = iter_leaf_parts(root, is_opaque=lambda part: part.media_type == b"message/rfc822")
    if any(part.media_type == b"message/rfc822" for part in parts):
        yield _Trait("an attached message, as a report or a forward does", is_sender_text=False)
    if not message.text and not message.attachments and not message.markup:
        yield _Trait("no body", is_sender_text=False)
    if not message.sender_address:
        yield _Trait("no From address", is_sender_text=False)
    elif label == "spam":  # One correspondent may write most of a site's ham.
        yield _Trait(f"the sender {message.sender_address.lower()}", is_sender_text=False)
    # A mailing list adds its tag and footer before arrival.
    if not {"list-id", "list-post", "mailing-list"} & message.headers.keys():
        for description in _iter_text_traits(message):
            yield _Trait(description, is_sender_text=True)


def _iter_text_traits(message: ParsedMessage) -> Iterator[str]:
    """Yield descriptions in which each number is 0, since a tag may include a score."""
    subject = _DIGITS.sub("0", message.subject[:1000])
    prefix = _SUBJECT_PREFIX.match(subject)
    if prefix and prefix[0].lower() not in _REPLY_PREFIXES:
        yield f'the subject prefix "{prefix[0]}"'
    elif suffix := _SUBJECT_SUFFIX.search(subject[-60:]):
        yield f'the subject suffix "{suffix[0]}"'
    words = _DIGITS.sub("0", message.text).split()
    if len(words) > _PHRASE_WORD_COUNT:
        yield f'text that starts with "{" ".join(words[:_PHRASE_WORD_COUNT])[:100]}"'
        yield f'text that ends with "{" ".join(words[-_PHRASE_WORD_COUNT:])[-100:]}"'
    for name, _ in message.attachments:
        if name:
            yield f'the attachment "{_DIGITS.sub("0", name[:100])}"'
