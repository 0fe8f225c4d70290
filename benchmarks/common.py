"""Shared benchmark code: corpus loading, the nbmilter adapter and process accounting."""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.peers import FilterResult, SpamFilter
from tests.support.processes import measure_memory_mb
from tests.support.site import Site

Corpus = Sequence[tuple[str, Path]]  # Label and file, in delivery order.


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "corpus", type=Path, help="a directory with an `index` of `LABEL FILE` lines"
    )
    return parser


def read_index(corpus: Path) -> list[tuple[str, Path]]:
    rows = (line.split(None, 1) for line in (corpus / "index").read_text().splitlines())
    return [(label, corpus.resolve() / name) for label, name in rows]


def read_with_crlf(file: Path) -> bytes:
    content = file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    return content if content.endswith(b"\r\n") else content + b"\r\n"


def train_filter(spam_filter: SpamFilter, corpus: Corpus) -> None:
    for selected_label in ("ham", "spam"):
        if files := [file for label, file in corpus if label == selected_label]:
            spam_filter.train_files(selected_label, files)


def print_result(**row: object) -> None:
    rounded = {
        key: float(f"{value:.4g}") if isinstance(value, float) else value
        for key, value in row.items()
    }
    print(json.dumps(rounded), flush=True)


class NbmilterFilter(Site):
    """nbmilter as a SpamFilter, through its CLI, starting from an empty model."""

    run = Site.run_subprocess  # The measured times must include start-up.

    def train_files(self, label: str, files: Sequence[Path]) -> None:
        self.run("train", f"--{label}", *files)

    def score_files(self, files: Sequence[Path]) -> list[FilterResult]:
        rows = self.run_json("score", *files)
        return [
            FilterResult(row["log_odds"], row["verdict"] == "spam", row["score"] >= 8)
            for row in rows
        ]


def measure_wall_seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def read_process_tree(root_pids: Sequence[int]) -> dict[int, list[str]]:
    """Return the /proc/PID/stat fields, from the state on, of `root_pids` and descendants."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
    pids = list(root_pids)
    for pid in pids:
        pids += [child for child, fields in stats.items() if int(fields[1]) == pid]
    return {pid: stats[pid] for pid in pids}


def measure_cpu_seconds(root_pids: Sequence[int]) -> float:
    ticks = sum(
        int(field) for fields in read_process_tree(root_pids).values() for field in fields[11:15]
    )
    return ticks / os.sysconf("SC_CLK_TCK")


def measure_tree_memory_mb(root_pids: Sequence[int]) -> float:
    return measure_memory_mb(read_process_tree(root_pids))
