"""Measure the cost and the latency of corrections, on a small and a large synthetic store.

For each size, a daemon gets one correction every 3 s, in three phases that each print a JSON line:

    feedback  files in the feedback directory, all from one user, which causes trial fits
    train     `train --spam FILE`
    busy      both in turn, during a full fit and with four users' batches pending

The exit status is 1 if a correction takes over 2 s to change the verdict, if training takes 15% of
a core in the first phase, or if the median of three ratios of the CPU time of `train --spam FILE`
at the two sizes exceeds 2.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, count, cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.common import measure_cpu_seconds, print_result, read_process_tree
from benchmarks.training import measure_command, run_site
from nbmilter.classifier.model import SPAM_SCORE
from nbmilter.daemon.training_jobs import BACKGROUND_CPU_FRACTION, EXPIRY_INTERVAL_SECONDS
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from nbmilter.storage.model_file import ReloadableModel
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.base_fit import MAX_LAG, compute_boundary_step
from nbmilter.training.model_sync import build_fit_options
from tests.support.site import Site
from tests.support.training import submit_messages

SMALL_SAMPLE_COUNT = 1500
INTERVAL_SECONDS = 3
RUN_COUNT = 3
MAX_CPU_RATIO, MAX_LATENCY_SECONDS, MAX_CORE_PERCENT = 2, 2, 15
PENDING_BATCH_COUNT, PENDING_BATCH_SIZE = 4, 60
BUSY_CORRECTION_COUNT = 8
WORDS_PER_MESSAGE = 150
LABELS = ("ham", "spam")

_letters = random.Random(0)
_WORDS = ["".join(_letters.choices("abdefgiklmnoprstu", k=3 + n % 7)) for n in range(300_000)]
_POOLS = {name: _WORDS[index::3] for index, name in enumerate(("common", *LABELS))}
_ZIPF = list(accumulate(1 / rank for rank in range(3, 3 + len(_WORDS) // 3)))


def build_message(number: int, label: str) -> bytes:
    """Return a message whose words have a Zipf distribution, a third of them typical of `label`."""
    generator = random.Random(number)
    words = [
        word
        for pool in ("common", "common", label)
        for word in generator.choices(_POOLS[pool], cum_weights=_ZIPF, k=WORDS_PER_MESSAGE // 3)
    ]
    generator.shuffle(words)
    return (
        f"From: desk@{label}{number // 20}.example\r\nTo: user@example.org\r\n"
        f"Message-ID: <{number}@example.net>\r\nSubject: {words[0]}\r\n\r\n{' '.join(words)}\r\n"
    ).encode()


def create_site(directory: Path, sample_count: int, template_directory: Path) -> Site:
    """Return a site with a copy of the store in `template_directory`, which is built if missing."""
    template = Site(template_directory / str(sample_count))
    with closing(open_store(template.settings)) as store:
        samples = (
            TrainingSample.from_content(
                build_message(number, label), label, "", is_correction=False
            )
            for number in range(sum(store.samples.count_samples().values()), sample_count)
            for label in [LABELS[number % 2]]
        )
        store.samples.submit_samples(samples, source="train")
    template.run_subprocess("train")  # This updates the cached features, if they are outdated.
    site = Site(directory / str(sample_count))
    shutil.copytree(template.state_dir, site.state_dir)
    os.sync()  # Or writing the copy back would delay the daemon's fsync calls.
    return site


class Benchmark:
    """Reports ham-like messages as spam, which is the most work for a correction."""

    def __init__(self, site: Site, sample_count: int) -> None:
        self._site, self._sample_count = site, sample_count
        self._messages = (build_message(number, "ham") for number in count(sample_count))
        self._model_file = ReloadableModel(site.settings.model_path)
        self._message_path = site.directory / "missed.eml"
        self._train_processes = ExitStack()
        with closing(open_store(site.settings)) as store:
            self._step = compute_boundary_step(store, build_fit_options(site.settings))
        # The mean number of corrections that are applied to a base fit.
        self._submit_messages(min(self._step, MAX_LAG) + self._step // 2, "admin", "train")
        for path in site.state_dir.glob("base-fit.*"):
            path.unlink()
        self._full_fit_seconds = measure_command(site, "train")[1]

    def measure_train_command(self) -> float:
        self._message_path.write_bytes(next(self._messages))
        arguments = "--spam", self._message_path, "--by", "benchmark"
        cpu_seconds = measure_command(self._site, "train", *arguments)[1]
        # A store over `learning.max_lessons` would start the daemon with an expiry and a full fit.
        self._site.run("lessons", "undo", "--by", "benchmark")
        return cpu_seconds

    def measure_daemon(self, correction_count: int) -> Iterator[str]:
        """Print the result of each phase, and yield an error for each missed target."""
        with run_site(self._site), self._train_processes:
            time.sleep(INTERVAL_SECONDS)
            yield from self._measure_steady_state(correction_count)
            yield from self._run_phase("train", [self._start_train_command], RUN_COUNT)
            with closing(open_store(self._site.settings)) as store:
                submit_messages(store, [next(self._messages)], "ham")  # It requires a full fit.
            for user in range(PENDING_BATCH_COUNT):
                self._submit_messages(PENDING_BATCH_SIZE, f"user{user}", "dovecot")
            methods = self._write_feedback_file, self._start_train_command
            yield from self._run_phase("busy", methods, BUSY_CORRECTION_COUNT)

    def _measure_steady_state(self, correction_count: int) -> Iterator[str]:
        started_at, start_seconds = time.monotonic(), self._measure_cpu_seconds()
        yield from self._run_phase("feedback", [self._write_feedback_file], correction_count)
        daemon_percent, trainer_percent = (
            100 * (end - start) / (time.monotonic() - started_at)
            for start, end in zip(start_seconds, self._measure_cpu_seconds(), strict=True)
        )
        fit_percent = trainer_percent
        if correction_count < self._step:
            # The phase was too short for a base fit, which shares its budget with the trials.
            fit_percent += 100 * self._full_fit_seconds / (self._step * INTERVAL_SECONDS)
            fit_percent = max(trainer_percent, min(fit_percent, 100 * BACKGROUND_CPU_FRACTION))
        expiry_percent = 100 * self._full_fit_seconds / EXPIRY_INTERVAL_SECONDS
        percent = daemon_percent + fit_percent + expiry_percent
        print_result(
            samples=self._sample_count,
            full_fit_cpu_seconds=self._full_fit_seconds,
            corrections_per_full_fit=self._step,
            daemon_core_percent=daemon_percent,
            trainer_core_percent=trainer_percent,
            amortized_core_percent=percent,
        )
        if percent >= MAX_CORE_PERCENT:
            yield f"{self._sample_count} samples: the daemon took {percent:.1f}% of a core"

    def _measure_cpu_seconds(self) -> tuple[float, float]:
        """Return the CPU time of the daemon's permanent processes, and that of its trainers."""
        pids = [self._site.process.pid, *self._site.list_child_pids()]
        stats = read_process_tree(pids[:1])
        ticks = sum(int(field) for pid in pids for field in stats[pid][11:13])  # utime and stime
        daemon_seconds = ticks / os.sysconf("SC_CLK_TCK")
        return daemon_seconds, measure_cpu_seconds(pids[:1]) - daemon_seconds

    def _run_phase(
        self, name: str, methods: Sequence[Callable[[bytes], None]], correction_count: int
    ) -> Iterator[str]:
        latencies = list(map(self._measure_latency, islice(cycle(methods), correction_count)))
        late_count = sum(latency > MAX_LATENCY_SECONDS for latency in latencies)
        print_result(
            samples=self._sample_count,
            phase=name,
            corrections=correction_count,
            late=late_count,
            median_seconds=median(latencies),
            max_seconds=max(latencies),
        )
        if late_count:
            yield f"{self._sample_count} samples: {late_count} corrections were late in {name!r}"

    def _measure_latency(self, submit_message: Callable[[bytes], None]) -> float:
        """Return the seconds until the verdict changes, up to INTERVAL_SECONDS, which it takes."""
        content = next(content for content in self._messages if not self._is_flagged(content))
        submitted_at = time.monotonic()
        deadline = submitted_at + INTERVAL_SECONDS
        submit_message(content)
        while not self._is_flagged(content) and time.monotonic() < deadline:
            time.sleep(0.05)
        latency = time.monotonic() - submitted_at
        time.sleep(max(0, INTERVAL_SECONDS - latency))
        return latency

    def _is_flagged(self, content: bytes) -> bool:
        score = self._model_file.get_model().score_message(parse_message(content)).score
        return score >= SPAM_SCORE

    def _write_feedback_file(self, content: bytes) -> None:
        (self._site.state_dir / f"feedback/spam/{time.time_ns()}.eml").write_bytes(content)

    def _start_train_command(self, content: bytes) -> None:
        """The command returns only after all full fits, which is later than the verdict changes."""
        self._message_path.write_bytes(content)
        command = self._site.build_command("train", "--spam", self._message_path)
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self._train_processes.enter_context(process)
        self._train_processes.callback(process.kill)

    def _submit_messages(self, message_count: int, submitter: str, source: str) -> None:
        with closing(open_store(self._site.settings)) as store:
            messages = islice(self._messages, message_count)
            submit_messages(
                store, messages, "spam", submitter=submitter, source=source, is_correction=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=100_000, help="the size of the large store")
    parser.add_argument("--corrections", type=int, default=100, help="how many in the first phase")
    parser.add_argument("--stores", type=Path, help="a directory that keeps the stores for reuse")
    arguments = parser.parse_args()
    if arguments.samples <= SMALL_SAMPLE_COUNT or arguments.corrections < 1:
        parser.error(f"expected --samples over {SMALL_SAMPLE_COUNT}, and --corrections over 0")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        templates = (arguments.stores or directory / "templates").resolve()
        small, large = (
            Benchmark(create_site(directory, sample_count, templates), sample_count)
            for sample_count in (SMALL_SAMPLE_COUNT, arguments.samples)
        )
        costs = [
            (small.measure_train_command(), large.measure_train_command()) for _ in range(RUN_COUNT)
        ]
        ratio = median(large_cost / small_cost for small_cost, large_cost in costs)
        print_result(
            small_train_cpu_seconds=median(cost for cost, _ in costs),
            large_train_cpu_seconds=median(cost for _, cost in costs),
            median_ratio=ratio,
        )
        errors = [
            error for each in (small, large) for error in each.measure_daemon(arguments.corrections)
        ]
    if ratio > MAX_CPU_RATIO:
        errors.append(f"the CPU ratio is {ratio:.2f}, expected at most {MAX_CPU_RATIO}")
    sys.exit("\n".join(errors) or 0)


if __name__ == "__main__":
    main()
