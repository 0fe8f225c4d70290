"""Loads labeled mail in time order and replays it, for `evaluate` and `tune`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.classifier.replay import replay_block, select_scored_blocks
from nbmilter.classifier.training_set import BoolArray, Example, FloatArray
from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError, NotFoundError
from nbmilter.filtering.results_key import load_results_key
from nbmilter.mail.fingerprint import compute_fingerprint
from nbmilter.mail.former_filters import restore_original_message
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.mail.signed_results import restore_results
from nbmilter.mailboxes.detection import get_non_mail_reason
from nbmilter.mailboxes.message_state import get_exclusion_reason
from nbmilter.mailboxes.reader import RawMessage, find_messages
from nbmilter.storage import open_store
from nbmilter.training.model_sync import build_fit_options
from nbmilter.training.progress import ProgressTracker, ignore_progress
from nbmilter.util.text import format_count, sanitize_text


class LabeledMessage(NamedTuple):
    name: str
    subject: str
    time: float
    example: Example


class Replay(NamedTuple):
    """The scored messages, with one array element for each."""

    messages: list[LabeledMessage]
    is_spam: BoolArray
    log_odds: FloatArray
    scores: FloatArray
    is_known_sender: BoolArray
    notes: list[str]


def replay_messages(
    settings: Settings,
    corpus: Path | None,
    ham_paths: Sequence[Path],
    spam_paths: Sequence[Path],
    track_progress: ProgressTracker = ignore_progress,
) -> Replay:
    """Replay `corpus`, or `ham_paths` and `spam_paths`, or else the stored training samples.

    Raises UserError if the input is unreadable or too small.
    """
    if corpus and (ham_paths or spam_paths):
        raise InvalidInputError("give either a corpus or --ham and --spam, not both")
    skipped_counts: Counter[str] = Counter()
    source: Iterator[LabeledMessage]
    if corpus:
        results_key = load_results_key(settings)
        source = (
            _build_labeled_message(raw_message, is_spam, settings, results_key)
            for path, is_spam in _read_corpus_index(corpus)
            for raw_message in find_messages([path])
        )
    elif ham_paths or spam_paths:
        source = _iter_file_messages(ham_paths, spam_paths, settings, skipped_counts)
    else:
        source = _iter_stored_messages(settings)
    messages = list(track_progress(source, "Reading", None))
    notes = []
    if skipped_counts:
        counts = (format_count(count, kind) for kind, count in skipped_counts.items())
        notes.append(f"Left out: {', '.join(counts)}.")
    if not corpus:
        messages.sort(key=lambda message: message.time)
        if not _is_half_of_each_label_scored(messages):
            messages = _interleave_labels(messages)
            notes.append("The ham and the spam hardly overlap in time, so they were interleaved.")
    if correction_count := sum(message.example.is_correction for message in messages):
        notes.append(
            f"Corrections are harder than most mail, and {correction_count:,} of these lessons "
            "are corrections."
        )

    examples, options = [message.example for message in messages], build_fit_options(settings)
    blocks = select_scored_blocks(examples)
    results = [
        result
        for block in track_progress(blocks, "Replaying", len(blocks))
        for result in replay_block(examples, block, options)
    ]
    scored_messages = [messages[result.example_index] for result in results]
    is_spam = np.array([message.example.is_spam for message in scored_messages], np.bool_)
    if is_spam.all() or not is_spam.any():
        spam_count = sum(example.is_spam for example in examples)
        raise InvalidInputError(
            f"there is too little mail to evaluate: {len(examples) - spam_count:,} ham and "
            f"{spam_count:,} spam. A replay trains on {MIN_SAMPLES_PER_LABEL} of each first, and "
            "then needs received ham and spam to score"
        )
    log_odds, scores = np.array([result.score[:2] for result in results]).T
    is_known_sender = np.array([result.is_known_sender for result in results], np.bool_)
    return Replay(scored_messages, is_spam, log_odds, scores, is_known_sender, notes)


def _read_corpus_index(corpus: Path) -> list[tuple[Path, bool]]:
    """Return the path of each message in `corpus`, and whether it is spam."""
    index_path = corpus / "index" if corpus.is_dir() else corpus
    if not index_path.is_file():
        raise NotFoundError(
            f"{index_path} is missing. A corpus has an index of `ham FILE` and `spam FILE` lines; "
            "for plain directories use --ham and --spam"
        )
    entries = []
    lines = index_path.read_text("utf-8-sig", "surrogateescape").splitlines()
    for line_number, line in enumerate(lines, 1):
        match line.split(None, 1):
            case ["ham" | "spam" as label, name]:
                entries.append((index_path.parent / name.strip(), label == "spam"))
            case [_, *_]:
                raise InvalidInputError(
                    f"{index_path}, line {line_number}: expected `ham FILE` or `spam FILE`"
                )
    return entries


def _iter_file_messages(
    ham_paths: Sequence[Path],
    spam_paths: Sequence[Path],
    settings: Settings,
    skipped_counts: Counter[str],
) -> Iterator[LabeledMessage]:
    """Yield each message once, since a duplicate would be scored by a model trained on it."""
    seen_keys = set()
    results_key = load_results_key(settings)
    for paths, is_spam in ((ham_paths, False), (spam_paths, True)):
        for raw_message in find_messages(paths):
            if get_non_mail_reason(raw_message):
                skipped_counts["non-mail file"] += 1
                continue
            if get_exclusion_reason(raw_message, is_spam=is_spam):
                skipped_counts["deleted or mislabeled message"] += 1
                continue
            message = _build_labeled_message(raw_message, is_spam, settings, results_key)
            if (key := (message.example.fingerprint, is_spam)) in seen_keys:
                skipped_counts["repeated message"] += 1
            else:
                seen_keys.add(key)
                yield message


def _build_labeled_message(
    raw_message: RawMessage, is_spam: bool, settings: Settings, results_key: bytes
) -> LabeledMessage:
    message = parse_message(restore_original_message(raw_message.content))
    restore_results(message, results_key)
    features, source, *_ = analyze_message(message, settings.trusted_verifier)
    example = Example(compute_fingerprint(message), features, is_spam, source=source)
    subject = sanitize_text(message.subject, 200)
    return LabeledMessage(raw_message.name, subject, _parse_arrival_time(message), example)


def _iter_stored_messages(settings: Settings) -> Iterator[LabeledMessage]:
    for event, message in open_store(settings).samples.iter_accepted_messages():
        features, source, *_ = analyze_message(message, settings.trusted_verifier)
        is_spam = event.label == "spam"
        example = Example(
            event.fingerprint, features, is_spam, event.is_correction, event.is_sent, source
        )
        timestamp = min(_parse_arrival_time(message), event.time)
        yield LabeledMessage(f"lesson {event.id}", event.subject, timestamp, example)


def _parse_arrival_time(message: ParsedMessage) -> float:
    """Return the time in the topmost Received header, which a sender cannot forge, or in Date."""
    for header_name in ("received", "date"):
        try:
            date_text = message.headers[header_name][0].rpartition(";")[2]
            return parsedate_to_datetime(date_text[:200]).timestamp()
        except KeyError, ValueError, OverflowError:
            continue
    return math.inf


def _is_half_of_each_label_scored(messages: list[LabeledMessage]) -> bool:
    examples = [message.example for message in messages]
    total_counts = Counter(example.is_spam for example in examples)
    scored_counts = Counter(
        examples[index].is_spam for block in select_scored_blocks(examples) for index in block
    )
    return all(2 * scored_counts[is_spam] >= total_counts[is_spam] for is_spam in (False, True))


def _interleave_labels(messages: list[LabeledMessage]) -> list[LabeledMessage]:
    """Distribute ham and spam evenly, preserving the order within each label."""
    ranked = []
    for is_spam in (False, True):
        group = [message for message in messages if message.example.is_spam == is_spam]
        ranked += [((index + 0.5) / len(group), message) for index, message in enumerate(group)]
    return [message for _, message in sorted(ranked, key=lambda pair: pair[0])]
