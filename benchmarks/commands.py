"""Compare the wall time of `nbmilter score` with bogofilter, and start-up with `import numpy`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.common import (
    NbmilterFilter,
    create_argument_parser,
    measure_wall_seconds,
    print_result,
    read_index,
    train_filter,
)
from benchmarks.synthetic_mail import MESSAGE_KINDS, write_messages


def compare_jobs(
    name: str, own_job: Callable[[], object], peer_job: Callable[[], object], run_count: int
) -> None:
    pairs = [
        (measure_wall_seconds(own_job), measure_wall_seconds(peer_job)) for _ in range(run_count)
    ]
    print_result(
        job=name,
        seconds=median(own for own, _ in pairs),
        peer_seconds=median(other for _, other in pairs),
        time_to_peer=median(own / other for own, other in pairs),
    )


def main() -> None:
    corpus = read_index(create_argument_parser(__doc__).parse_args().corpus)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        site, bogofilter = NbmilterFilter(directory / "site"), peers.Bogofilter(directory)
        train_filter(site, corpus[::2])
        train_filter(bogofilter, corpus[::2])
        for kind in ("typical", *MESSAGE_KINDS):
            files = (
                write_messages(kind, directory)
                if kind in MESSAGE_KINDS
                else [file for _, file in corpus]
            )
            jobs = partial(site.score_files, files), partial(bogofilter.score_files, files)
            compare_jobs(f"score {len(files)} {kind}, beside bogofilter", *jobs, run_count=3)
        import_numpy = partial(subprocess.run, [sys.executable, "-c", "import numpy"], check=True)
        compare_jobs(
            "score one file, beside import numpy",
            partial(site.score_files, [corpus[0][1]]),
            import_numpy,
            15,
        )

        def start_daemon() -> None:
            site.start().http_get("/healthz")

        for _ in range(3):
            print_result(
                job="serve, until /healthz answers", seconds=measure_wall_seconds(start_daemon)
            )
            site.stop()


if __name__ == "__main__":
    main()
