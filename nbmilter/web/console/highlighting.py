"""Highlighting of the words that contribute most to a message's score."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmilter.classifier.explanation import FeatureContribution
from nbmilter.classifier.tokens import normalize_text
from nbmilter.util.text import sanitize_text

MAX_HIGHLIGHTED_WORDS = 12
MIN_WORDS_PER_HIGHLIGHT = 8

_ALPHANUMERIC_RUN = re.compile(r"([^\W_]+)")


class Span(NamedTuple):
    text: str
    weight: float = 0.0  # Zero if the span is not highlighted.


def highlight_text(text: str, contributions: Sequence[FeatureContribution]) -> list[Span]:
    """Sanitize `text` except for its line feeds, and split it into spans that cover all of it.

    Only the first occurrence of each of its strongest words has a weight.
    """
    word_weights = _sum_word_weights(contributions)
    lines = (sanitize_text(line, len(line)) for line in text.split("\n"))
    spans = [Span(token) for token in _iter_tokens("\n".join(lines))]
    words = {
        index: normalize_text(span.text).decode()
        for index, span in enumerate(spans)
        if span.text.isalnum()
    }
    first_indices = {word: index for index, word in reversed(words.items()) if word in word_weights}
    max_count = min(max(len(words) // MIN_WORDS_PER_HIGHLIGHT, 1), MAX_HIGHLIGHTED_WORDS)
    for word in sorted(first_indices, key=lambda word: -abs(word_weights[word]))[:max_count]:
        spans[first_indices[word]] = Span(spans[first_indices[word]].text, word_weights[word])
    return spans


def _sum_word_weights(contributions: Sequence[FeatureContribution]) -> dict[str, float]:
    word_weights: defaultdict[str, float] = defaultdict(float)
    for contribution in contributions:
        if (
            contribution.kind in ("word", "pair", "subject")
            and " (before " not in contribution.text
        ):
            words = _ALPHANUMERIC_RUN.findall(contribution.text)
            for word in words:
                word_weights[word] += contribution.weight / len(words)
    return word_weights


def _iter_tokens(text: str) -> Iterator[str]:
    for run in filter(None, _ALPHANUMERIC_RUN.split(text)):
        # In scripts without spaces, each character is a word.
        yield from run if run.isalnum() and b" " in normalize_text(run).strip() else (run,)
