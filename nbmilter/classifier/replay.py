"""Replaying mail in order: each block is scored by a model of the blocks before it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.model import Score
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL, FitOptions
from nbmilter.classifier.training_set import Example

BLOCKS = 20


class ReplayResult(NamedTuple):
    example_index: int
    score: Score
    is_known_sender: bool  # The source has ham in the earlier blocks.


def select_scored_blocks(examples: Sequence[Example]) -> list[range]:
    """Return the blocks that come after enough samples of each label."""
    block_size = max(1, -(-len(examples) // BLOCKS))
    blocks = []
    label_counts: Counter[bool] = Counter()
    for start in range(0, len(examples), block_size):
        block = range(start, min(start + block_size, len(examples)))
        if min(label_counts[False], label_counts[True]) >= MIN_SAMPLES_PER_LABEL:
            blocks.append(block)
        label_counts.update(examples[index].is_spam for index in block)
    return blocks


def replay_block(
    examples: Sequence[Example], block: range, options: FitOptions
) -> Iterator[ReplayResult]:
    """Score the block's mail, except sent mail, which is never filtered."""
    # As in the store, a message is one sample, and its latest label is effective.
    earlier = {example.fingerprint: example for example in examples[: block.start]}
    model = fit_model(list(earlier.values()), options).model
    known_keys = {e.source.key for e in earlier.values() if not (e.is_spam or e.is_sent)}
    for index in block:
        if model.is_ready and not examples[index].is_sent:
            features, source = examples[index].features, examples[index].source
            yield ReplayResult(
                index, model.score_features(features, source), source.key in known_keys
            )
