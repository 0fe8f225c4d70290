"""Wall time, CPU and memory of `init` on Maildirs of growing size, beside bogofilter's training.

The Maildirs repeat the corpus. Each repetition has new Message-IDs and new long words.
"""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    create_argument_parser,
    measure_wall_seconds,
    print_result,
    read_index,
    train_filter,
)
from benchmarks.training import create_site, iter_corpus_copies, measure_command

MAILBOX_COUNT = 50


def write_maildirs(corpus: Corpus, mail_root: Path, message_count: int) -> Corpus:
    files = []
    for number, (label, content) in enumerate(islice(iter_corpus_copies(corpus), message_count)):
        maildir = mail_root / f"user{number % MAILBOX_COUNT}" / "Maildir"
        directory = maildir / ".Junk" if label == "spam" else maildir
        for name in ("cur", "new", "tmp"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        file = directory / "cur" / f"{1_700_000_000 + number}.M{number}.host:2,S"
        file.write_bytes(content)
        files.append((label, file))
    return files


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--no-peer", action="store_true", help="skip bogofilter")
    arguments = parser.parse_args()
    corpus = read_index(arguments.corpus)
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            files = write_maildirs(corpus, directory / "mail", size)
            site = create_site(directory / "site")
            seconds, cpu_seconds, peak_mb = measure_command(site, "init", "-y", directory / "mail")
            result = {
                "messages": size,
                "samples": sum(site.run_json("status")[0]["lessons"].values()),
                "seconds": seconds,
                "cpu_seconds": cpu_seconds,
                "cpu_us_per_message": cpu_seconds / size * 1e6,
                "peak_memory_mb": peak_mb,
            }
            if not arguments.no_peer:
                peer_job = partial(train_filter, peers.Bogofilter(directory), files)
                result["time_to_peer"] = seconds / measure_wall_seconds(peer_job)
            print_result(**result)


if __name__ == "__main__":
    main()
