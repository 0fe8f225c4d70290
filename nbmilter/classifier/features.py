"""The binary features of a message, as 32-bit hashes.

The top two bits give a feature's family. A sorted array has first what the sender checks give, then
the words, then the rest of what the text gives, then what the headers and the structure give.
"""

import zlib
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.fields import extract_fields
from nbmilter.classifier.sender import Sender, identify_sender
from nbmilter.classifier.sender_features import (
    REPEAT_COUNT,
    describe_authentication,
    describe_sender,
    hash_facts,
)
from nbmilter.classifier.tokens import (
    MAX_BYTES,
    Tokens,
    is_unspaced_script,
    normalize_text,
    tokenize,
)
from nbmilter.mail.attachments.extraction import merge_attachment_content
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.text import collapse_whitespace, remove_invisible_characters

FEATURE_VERSION = 3
FEATURE_DTYPE = np.dtype("<u4")

Features = NDArray[np.uint32]

FIRST_WORD = np.uint32(1 << 30)
FIRST_PHRASE = np.uint32(2 << 30)
FIRST_FIELD = np.uint32(3 << 30)

MAX_SUBJECT_CHARACTERS = 300
PAIRED_TOKENS = 300
EDGE_TOKENS = 30
NGRAM_PREFIX_BYTES = 400
NGRAM_BYTES = 4

_TEXT = "word"
_TEXT_BOUNDS = np.array([FIRST_WORD, FIRST_FIELD])
_MIXER = np.uint32(0x9E3779B1)
_PAIR_FACTOR = np.uint32(0x85EBCA6B)
_OPENING_SALT = np.uint32(0x27D4EB2F)
_CLOSING_SALT = np.uint32(0x165667B1)
_FAMILY_BITS = np.uint32(2)


class FeatureName(NamedTuple):
    """A feature's human-readable name."""

    kind: str
    text: str
    word: str = ""  # The word of the text that this feature is a piece or a position of.


class _Extraction(NamedTuple):
    normalized: bytes
    names: tuple[str, ...]
    tokens: Tokens
    bounds: NDArray[np.intp]  # Each field's first token; the text is the last field.
    text_offset: int
    runs: list[Features]
    features: Features  # The runs, one after another, mixed and marked with their family.


def extract_features(message: ParsedMessage, sender: Sender | None = None) -> Features:
    """Return the message's features, sorted and unique. Without `sender`, it adds none."""
    message = merge_attachment_content(message)
    features = _extract_unsorted(message).features
    if sender is not None:
        sender_features = hash_facts(describe_sender(message, sender), int(FIRST_FIELD))
        check_features = hash_facts(describe_authentication(sender), 0)
        features = np.concatenate([features, sender_features, check_features])
    features.sort()
    is_new = np.empty(len(features), np.bool_)
    is_new[:1] = True
    np.not_equal(features[1:], features[:-1], out=is_new[1:])
    return features.compress(is_new)


def select_text_features(features: Features) -> Features:
    """Return the part of sorted `features` that comes from the subject and the text."""
    start, end = features.searchsorted(_TEXT_BOUNDS).tolist()
    return features[start:end]


def extract_word_features(words: Sequence[str]) -> Features:
    """Return the features that the words of a list have in a message, sorted and unique."""
    batches = [np.zeros(0, FEATURE_DTYPE)]
    for start in range(0, len(words), 100):
        batches.append(extract_features(ParsedMessage(text=" ".join(words[start : start + 100]))))
    features = np.unique(np.concatenate(batches))
    return features[features < FIRST_PHRASE]


def extract_feature_names(
    message: ParsedMessage, verifier: str | None = None
) -> dict[int, FeatureName]:
    """Return the same features as `extract_features`, each with its name."""
    message = merge_attachment_content(message)
    normalized, names, tokens, bounds, text_offset, runs, features = _extract_unsorted(message)
    spans = list(zip((tokens.before + 1).tolist(), (tokens.last + 1).tolist(), strict=True))
    words = [normalized[start:end].decode(errors="replace") for start, end in spans]
    kinds = np.repeat(names, np.diff(bounds)).tolist()
    text = words[bounds[-2] :]
    unigrams, pairs, opening, closing, ngram_count = map(len, runs)

    feature_names = [FeatureName(kinds[i], words[i]) for i in range(unigrams)]
    for i in range(pairs):
        pair = normalized[spans[i][0] : spans[i + 1][1]].decode(errors="replace")
        if kinds[i] != kinds[i + 1]:
            feature_names.append(
                FeatureName(kinds[i], f"{words[i]} (before {kinds[i + 1]} {words[i + 1]})")
            )
        else:
            feature_names.append(FeatureName("pair" if kinds[i] == _TEXT else kinds[i], pair))
    feature_names += [FeatureName("opening word", word, word) for word in text[:opening]]
    feature_names += [
        FeatureName("closing word", word, word) for word in text[len(text) - closing :]
    ]
    offsets = np.arange(text_offset, text_offset + ngram_count)
    owners = tokens.last.searchsorted(offsets + 1).clip(max=len(words) - 1)
    for offset, owner in zip(offsets.tolist(), owners.tolist(), strict=True):
        ngram = normalized[offset : offset + NGRAM_BYTES].decode(errors="backslashreplace")
        feature_names.append(FeatureName("letters", ngram, words[owner] if words else ""))
    names_by_feature: dict[int, FeatureName] = {}
    for feature, feature_name in zip(features.tolist(), feature_names, strict=True):
        names_by_feature.setdefault(feature, feature_name)
    sender = identify_sender(message, verifier)
    for facts, family in (
        (describe_sender(message, sender), int(FIRST_FIELD)),
        (describe_authentication(sender), 0),
    ):
        for index, feature in enumerate(hash_facts(facts, family).tolist()):
            names_by_feature.setdefault(feature, FeatureName(*facts[index // REPEAT_COUNT]))
    return names_by_feature


def _extract_unsorted(message: ParsedMessage) -> _Extraction:
    fields = extract_fields(message)
    names = (*[name for name, _ in fields], _TEXT)
    pieces = [
        v.encode() if v.isascii() else normalize_text(remove_invisible_characters(v))
        for _, v in fields
    ]
    words = f"{collapse_whitespace(message.subject, MAX_SUBJECT_CHARACTERS)} {message.text}"
    pieces.append(words.encode() if words.isascii() else normalize_text(words))
    normalized = b" %b " % b" ".join(pieces)[: MAX_BYTES - 2].lower()
    offsets = list(accumulate([len(piece) + 1 for piece in pieces], initial=0))
    tokens = tokenize(normalized)
    bounds = tokens.before.searchsorted(np.array(offsets, np.intp))
    text_start = int(bounds[-2])

    salts = np.frombuffer(b"".join(map(_get_salt, names)), FEATURE_DTYPE)
    unigrams = salts.repeat(bounds[1:] - bounds[:-1])
    unigrams += tokens.hashes
    paired = unigrams[: text_start + PAIRED_TOKENS]
    text = unigrams[text_start:]
    text_offset = min(offsets[-2], len(normalized))
    ngram_count = max(0, min(NGRAM_PREFIX_BYTES, len(normalized) - text_offset - NGRAM_BYTES + 1))
    if not words.isascii() and is_unspaced_script(words[:NGRAM_PREFIX_BYTES]):
        ngram_count = 0  # They would count each character four more times.
    runs = [
        unigrams,
        paired[:-1] * _PAIR_FACTOR + paired[1:],
        text[:EDGE_TOKENS] + _OPENING_SALT,
        text[-EDGE_TOKENS:] + _CLOSING_SALT,
        np.ndarray(ngram_count, FEATURE_DTYPE, normalized, text_offset, (1,)),
    ]

    features = np.concatenate(runs)
    features *= _MIXER
    features >>= _FAMILY_BITS
    count = len(unigrams)
    features[:text_start] |= FIRST_FIELD
    # The class 1 gives FIRST_WORD, and the class 2 FIRST_PHRASE: marks are not words.
    features[text_start:count] |= tokens.classes[text_start:] * FIRST_WORD
    features[count:] |= FIRST_PHRASE
    features[count : count + min(text_start, len(runs[1]))] |= FIRST_FIELD
    return _Extraction(normalized, names, tokens, bounds, text_offset, runs, features)


@cache
def _get_salt(field_name: str) -> bytes:
    return zlib.crc32(field_name.encode()).to_bytes(4, "little")
