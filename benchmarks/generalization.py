"""Train on one site's mail, and measure that site's later mail and ham of other kinds.

The filter is trained on the first 80% of each --train corpus. Without --train it is untrained.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import NbmilterFilter, print_result, read_index, train_filter

TRAINING_FRACTION = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, nargs="+", default=[], metavar="CORPUS")
    parser.add_argument("--test", type=Path, nargs="+", required=True, metavar="CORPUS")
    parser.add_argument("--verifier", help="the authserv-id of the corpora's recorded results")
    args = parser.parse_args()
    training_set, test_sets = [], {"own": []}
    for corpus in map(read_index, args.train):
        split_index = int(TRAINING_FRACTION * len(corpus))
        training_set += corpus[:split_index]
        test_sets["own"] += corpus[split_index:]
    test_sets |= {path.name: read_index(path) for path in args.test}
    with tempfile.TemporaryDirectory() as directory:
        spam_filter = NbmilterFilter(Path(directory), trusted_verifier=args.verifier)
        train_filter(spam_filter, training_set)
        for name, corpus in test_sets.items():
            for label in ("ham", "spam"):
                if files := [file for file_label, file in corpus if file_label == label]:
                    results = spam_filter.score_files(files)
                    print_result(
                        corpus=name,
                        label=label,
                        count=len(files),
                        flagged_percent=100 * sum(r.is_spam for r in results) / len(files),
                        quarantined_percent=100
                        * sum(r.is_quarantined for r in results)
                        / len(files),
                    )


if __name__ == "__main__":
    main()
