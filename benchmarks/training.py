"""Measure training on a labelled corpus. Prints a JSON line for each part.

    train        `nbmilter train` beside Rspamd's Bayes. Needs root, Rspamd and Redis.
    refit        time and memory of a refit at 10,000 and 100,000 samples
    drop         from a file in feedback/spam to a changed verdict, at 10,000 samples, under load
    corrections  whether one correction applies to the next copy, and other verdicts changed
    idle         the CPU that the daemon uses to watch 2,000 Maildirs

Samples beyond the corpus are copies of it with their long words changed, so that the vocabulary
goes on growing.
"""

import logging
import os
import random
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    create_argument_parser,
    measure_cpu_seconds,
    print_result,
    read_index,
    read_with_crlf,
)
from nbmilter.classifier.features import extract_features
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model
from tests.support.mail import get_header_values
from tests.support.receiver import Receiver
from tests.support.site import Site

SAMPLE_COUNT = 10_000
WATCHED_MAILDIR_COUNT, IDLE_SECONDS = 2000, 60
PROBE_RECIPIENT = "probe@example.org"
RUN_COUNT = 3


def create_site(directory: Path, **learning: object) -> Site:
    return Site(
        directory, thresholds={"quarantine": None}, learning={"max_lessons": 10**6} | learning
    )


def measure_command(site: Site, *arguments: object) -> tuple[float, float, float]:
    """Run `nbmilter *arguments`. Return its wall seconds, CPU seconds and peak RSS in MB."""
    start = time.monotonic()
    process = subprocess.Popen(site.build_command(*arguments), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments[0]
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def iter_corpus_copies(corpus: Corpus) -> Iterator[tuple[str, bytes]]:
    """Repeat `corpus` without end, each time with new Message-IDs and new long words."""
    for copy in count():
        for label, path in corpus:
            content = path.read_bytes()
            if copy:
                content = re.sub(rb"(?<= )([a-z]{8,})(?= )", rb"\g<1>x%d" % copy, content)
                content = b"Message-ID: <%d@copy.example>\n%b" % (copy, content)
            yield label, content


def populate_samples(site: Site, corpus: Corpus, size: int) -> None:
    store = open_store(site.settings)
    remaining = (
        TrainingSample.from_content(content, label, "benchmark", is_correction=False)
        for label, content in iter_corpus_copies(corpus)
    )
    while missing := size - sum(store.samples.count_samples().values()):
        store.samples.submit_samples(islice(remaining, missing), source="train")
    store.close()


def build_message_variant(content: bytes) -> bytes:
    """Return `content` with a different Message-ID, Date, Received header and greeting."""
    headers, _, body = content.replace(b"\r\n", b"\n").partition(b"\n\n")
    headers = re.sub(rb"(?im)^(received|message-id|date):.*(\n[ \t].*)*\n?", b"", headers)
    new_headers = (
        b"Received: from other.example by mx.example.org; Fri, 2 Jan 2026 10:00:00 +0000\n"
        b"Message-ID: <4f1c9a77@other.example>\nDate: Fri, 2 Jan 2026 10:00:00 +0000\n"
    )
    greeting = b"" if b"base64" in headers.lower() else b"Dear valued reader,\n"
    return b"%b%b\n\n%b%b" % (new_headers, headers.rstrip(b"\n"), greeting, body)


def measure_training(corpus: Corpus, directory: Path) -> dict[str, object]:
    files = {kind: [path for label, path in corpus if label == kind] for kind in ("ham", "spam")}
    own_seconds, peer_seconds = [], []
    for number in range(RUN_COUNT):
        site = create_site(directory / str(number))
        own_seconds.append(
            measure_command(site, "train", "--ham", *files["ham"], "--spam", *files["spam"])[0]
        )
        with (
            tempfile.TemporaryDirectory() as peer_directory,
            peers.run_rspamd(Path(peer_directory), use_rules=False),
        ):
            start = time.monotonic()
            for label, paths in files.items():
                peers.Rspamd(0).train_files(label, paths)
            peer_seconds.append(time.monotonic() - start)
    ratio = median(peer / own for peer, own in zip(peer_seconds, own_seconds, strict=True))
    return {
        "nbmilter s": median(own_seconds),
        "rspamd-bayes s": median(peer_seconds),
        "times faster": ratio,
    }


def measure_refit(corpus: Corpus, directory: Path) -> dict[str, object]:
    results = {}
    for size in (SAMPLE_COUNT, 10 * SAMPLE_COUNT):
        site = create_site(directory / str(size))
        populate_samples(site, corpus, size)
        runs = []
        for _ in range(RUN_COUNT):
            for path in (site.settings.model_path, *site.state_dir.glob("base-fit.*")):
                path.unlink(missing_ok=True)
            runs.append(measure_command(site, "train"))
        results[f"{size} CPU s"] = median(cpu for _, cpu, _ in runs)
        results[f"{size} MB"] = max(megabytes for *_, megabytes in runs)
    store_size = (site.state_dir / "store.sqlite").stat().st_size
    ratio = results[f"{10 * SAMPLE_COUNT} CPU s"] / results[f"{SAMPLE_COUNT} CPU s"]
    return {**results, "times as long": ratio, "store MB": store_size / 2**20}


@contextmanager
def run_site(site: Site) -> Iterator[Receiver]:
    receiver = Receiver(site.upstream_port)
    try:
        site.start()
        yield receiver
    finally:
        site.stop()
        receiver.stop()


def measure_feedback_latency(corpus: Corpus, directory: Path) -> dict[str, object]:
    site = create_site(directory)
    populate_samples(site, corpus[::2], SAMPLE_COUNT)
    site.run("train")
    test_messages = [read_with_crlf(path) for label, path in corpus[1::2] if label == "spam"]
    stop_event, message_latencies, feedback_latencies = threading.Event(), [], []

    def send_background_mail() -> None:
        for _, path in cycle(corpus):
            start = time.monotonic()
            site.send(read_with_crlf(path))
            message_latencies.append(time.monotonic() - start)
            if stop_event.wait(0.02):
                return

    with run_site(site) as receiver:

        def is_flagged(content: bytes) -> bool:
            site.send(content, [PROBE_RECIPIENT])
            probe = next(
                m for m in receiver.messages[::-1] if m.recipients == [f"<{PROBE_RECIPIENT}>"]
            )
            return get_header_values(probe.content, "X-Spam-Flag") == ["YES"]

        sender_thread = threading.Thread(target=send_background_mail, daemon=True)
        sender_thread.start()
        for content in islice((m for m in test_messages if not is_flagged(m)), 7):
            start = time.monotonic()
            (site.state_dir / "feedback/spam/missed.eml").write_bytes(content)
            while not is_flagged(content):
                assert time.monotonic() - start < 60, "the verdict did not change in 60 s"
                time.sleep(0.05)
            feedback_latencies.append(time.monotonic() - start)
        assert sender_thread.is_alive(), "the background sender thread exited"
        stop_event.set()
        sender_thread.join()
    return {
        "drops": len(feedback_latencies),
        "median s": median(feedback_latencies),
        "slowest s": max(feedback_latencies),
        "messages meanwhile": len(message_latencies),
        "slowest message s": max(message_latencies),
    }


def measure_corrections(corpus: Corpus, directory: Path) -> dict[str, object]:
    """Train on every other message, then apply and undo one correction at a time."""
    settings = create_site(directory).settings
    store = open_store(settings)
    samples = (
        TrainingSample.from_content(p.read_bytes(), label, "", is_correction=False)
        for label, p in corpus[::2]
    )
    store.samples.submit_samples(samples, source="train")
    test_messages = [(label, path.read_bytes()) for label, path in corpus[1::2]]
    features = [extract_features(parse_message(content)) for _, content in test_messages]

    def classify_test_messages() -> list[bool]:
        refit_model(settings, store)
        model = load_model(settings.model_path)
        return [model.score_features(message_features).score >= 5 for message_features in features]

    before, generator = classify_test_messages(), random.Random(0)
    false_negatives = [
        i for i, (label, _) in enumerate(test_messages) if label == "spam" and not before[i]
    ]
    flagged = [i for i, is_flagged in enumerate(before) if is_flagged]
    # There are too few false positives to sample, so flagged spam is corrected to ham instead.
    selected = [
        *generator.sample(false_negatives, min(20, len(false_negatives))),
        *generator.sample(flagged, 10),
    ]
    effective_count, changed_percentages = 0, []
    for index in selected:
        content = test_messages[index][1]
        store.samples.submit_correction(
            content, "ham" if before[index] else "spam", submitter="u", source="train"
        )
        after = classify_test_messages()
        copy = load_model(settings.model_path).score_message(
            parse_message(build_message_variant(content))
        )
        effective_count += (copy.score >= 5) != before[index]
        own = set(features[index].tolist())
        changed = [i for i in range(len(test_messages)) if before[i] != after[i]]
        # Mail that shares half of its features with the corrected message is related to it.
        unrelated = [
            i for i in changed if len(own & {*features[i].tolist()}) < len(features[i]) / 2
        ]
        changed_percentages.append(100 * len(unrelated) / len(test_messages))
        store.samples.undo_events(submitter="u")
    return {
        "corrections": len(selected),
        "effective for the next copy": effective_count,
        "unrelated verdicts changed, mean %": sum(changed_percentages) / len(changed_percentages),
        "worst %": max(changed_percentages),
        "above 0.1%": sum(percentage > 0.1 for percentage in changed_percentages),
    }


def measure_idle_cpu(_corpus: Corpus, directory: Path) -> dict[str, object]:
    for user in range(WATCHED_MAILDIR_COUNT):
        for name in ("cur", "new"):
            (directory / f"mail/{user}/.Junk" / name).mkdir(parents=True)
    site = create_site(directory, watch_spam=[str(directory / "mail/*/.Junk")])
    with run_site(site):
        time.sleep(IDLE_SECONDS / 6)
        start = measure_cpu_seconds([site.process.pid])
        time.sleep(IDLE_SECONDS)
        return {
            "% of a core": 100 * (measure_cpu_seconds([site.process.pid]) - start) / IDLE_SECONDS
        }


PARTS = {
    "train": measure_training,
    "refit": measure_refit,
    "drop": measure_feedback_latency,
    "corrections": measure_corrections,
    "idle": measure_idle_cpu,
}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    peers.enter_network_namespace()
    logging.disable(logging.INFO)
    corpus = read_index(arguments.corpus)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as directory:
            print_result(part=name, **PARTS[name](corpus, Path(directory)))


if __name__ == "__main__":
    main()
