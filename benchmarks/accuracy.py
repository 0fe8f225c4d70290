"""Replay a labelled corpus through each filter, and print its accuracy.

The corpus is split into 20 blocks in delivery order. Each block is scored before it is trained on,
so no message is scored by a model that has seen it. Scoring starts once the filter has 25 samples
of each label.
"""

import tempfile
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, zip_longest
from pathlib import Path

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    NbmilterFilter,
    create_argument_parser,
    print_result,
    read_index,
    train_filter,
)
from benchmarks.peers import FilterResult, SpamFilter

BLOCK_COUNT, MIN_SAMPLES_PER_LABEL = 20, 25
FILTERS = ("nbmilter", "bogofilter", "rspamd-bayes", "rspamd")


@contextmanager
def start_filter(name: str) -> Iterator[SpamFilter]:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if name == "nbmilter":
            yield NbmilterFilter(directory)
        elif name == "bogofilter":
            yield peers.Bogofilter(directory)
        else:
            with peers.run_rspamd(directory, use_rules=name == "rspamd"):
                yield peers.Rspamd(spam_threshold=6 if name == "rspamd" else 0)


def replay_corpus(spam_filter: SpamFilter, corpus: Corpus) -> list[tuple[str, FilterResult]]:
    results: list[tuple[str, FilterResult]] = []
    sample_counts: Counter[str] = Counter()
    block_size = -(-len(corpus) // BLOCK_COUNT)
    for start in range(0, len(corpus), block_size):
        block = corpus[start : start + block_size]
        labels, files = zip(*block, strict=True)
        if min(sample_counts["ham"], sample_counts["spam"]) >= MIN_SAMPLES_PER_LABEL:
            results += zip(labels, spam_filter.score_files(files), strict=True)
        train_filter(spam_filter, block)
        sample_counts.update(labels)
    return results


def compute_metrics(results: Sequence[tuple[str, FilterResult]]) -> dict[str, float]:
    """Compute the metrics independently of nbmilter's own evaluation code."""
    ham = sorted(result.score for label, result in results if label == "ham")
    spam = [result.score for label, result in results if label == "spam"]
    # A tie between a ham and a spam counts as half a wrongly ordered pair.
    misordered_pair_count = sum(
        len(ham) - (bisect_left(ham, s) + bisect_right(ham, s)) / 2 for s in spam
    )
    threshold = ham[-1 - len(ham) // 1000]
    return {
        "ham": len(ham),
        "spam": len(spam),
        "1-AUC %": 100 * misordered_pair_count / len(ham) / len(spam),
        "false negative % at 0.1% false positives": 100
        * sum(s <= threshold for s in spam)
        / len(spam),
        "default: false positives": sum(r.is_spam for label, r in results if label == "ham"),
        "default: ham quarantined": sum(r.is_quarantined for label, r in results if label == "ham"),
        "default: false negatives": sum(not r.is_spam for label, r in results if label == "spam"),
    }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--filters", nargs="+", choices=FILTERS, default=FILTERS[:3])
    parser.add_argument("--interleave", nargs="+", type=Path, default=[], metavar="CORPUS")
    args = parser.parse_args()
    peers.enter_network_namespace()
    streams = map(read_index, [args.corpus, *args.interleave])
    corpus = list(filter(None, chain.from_iterable(zip_longest(*streams))))
    for name in args.filters:
        with start_filter(name) as spam_filter:
            print_result(
                corpus=args.corpus.name,
                filter=name,
                **compute_metrics(replay_corpus(spam_filter, corpus)),
            )


if __name__ == "__main__":
    main()
