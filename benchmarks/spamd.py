"""CPU per message of nbmilter's spamd listener and of SpamAssassin's spamd, both by `spamc`.

Needs root, spamc and spamd. Both filters train on the corpus's first half and scan from its second,
in a network namespace with only loopback. SpamAssassin runs its stock local rules and Bayes.
Neither makes DNS queries. With --agreement, compare spamc's and Exim's verdicts with `score` too.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import (
    Corpus,
    NbmilterFilter,
    create_argument_parser,
    measure_cpu_seconds,
    print_result,
    read_index,
    train_filter,
)
from benchmarks.peers import enter_network_namespace, run_daemon
from tests.support.spamd import run_spamc, scan_with_exim

NBMILTER_PORT, SPAMASSASSIN_PORT = 783, 784
WARM_UP_COUNT = 10


def check_message(port: int, content: bytes) -> tuple[bool, float]:
    process = run_spamc(port, "-c", content=content)
    if process.returncode not in (0, 1) or process.stdout.startswith(b"0/0"):
        raise RuntimeError(f"spamc exited with {process.returncode} on port {port}")
    return process.returncode == 1, float(process.stdout.partition(b"/")[0])


def measure_cpu_per_message(port: int, pid: int, messages: Sequence[bytes]) -> float:
    """Return the microseconds of the server's whole process tree, without spamc's."""
    for content in messages[:WARM_UP_COUNT]:
        check_message(port, content)
    start_seconds = measure_cpu_seconds([pid])
    for content in messages:
        check_message(port, content)
    return (measure_cpu_seconds([pid]) - start_seconds) / len(messages) * 1e6


def measure_spamassassin(directory: Path, training: Corpus, messages: Sequence[bytes]) -> float:
    directory.mkdir()
    options = [f"--cf=bayes_path {directory}/bayes", "--cf=bayes_auto_learn 0"]
    for selected_label in ("ham", "spam"):
        if files := [file for label, file in training if label == selected_label]:
            preferences = f"--prefspath={directory}/user_prefs"
            command = ["sa-learn", "--local", preferences, *options, f"--{selected_label}", *files]
            subprocess.run(command, check=True, capture_output=True)
    for path in (directory, *directory.iterdir()):
        shutil.chown(path, "debian-spamd")
    command = ["spamd", "--local", "--nouser-config", "--username=debian-spamd", "--syslog=stderr"]
    # One child that is never replaced, so that no start-up is counted.
    command += ["--max-children=1", f"--max-conn-per-child={len(messages) + 2 * WARM_UP_COUNT}"]
    command += [f"--listen=127.0.0.1:{SPAMASSASSIN_PORT}", *options]
    with run_daemon(command, SPAMASSASSIN_PORT, directory / "log") as process:
        return measure_cpu_per_message(SPAMASSASSIN_PORT, process.pid, messages)


def compare_verdicts(site: NbmilterFilter, directory: Path, files: Sequence[Path]) -> bool:
    """Print how many verdicts and scores equal those of `score`, and return whether all do."""
    expected = [(row["verdict"] == "spam", row["score"]) for row in site.run_json("score", *files)]
    messages = [file.read_bytes() for file in files]
    results_by_client = {
        "spamc": [check_message(NBMILTER_PORT, content) for content in messages],
        "exim": scan_with_exim(directory, NBMILTER_PORT, messages),
    }
    for client, results in results_by_client.items():
        pairs = list(zip(results, expected, strict=True))
        print_result(
            client=client,
            messages=len(pairs),
            spam=sum(is_spam for is_spam, _ in results),
            same_verdict=sum(actual[0] == reference[0] for actual, reference in pairs),
            same_score=sum(actual[1] == reference[1] for actual, reference in pairs),
        )
        for file, (actual, reference) in zip(files, pairs, strict=True):
            if actual != reference:
                print(f"{client}: {file}: {actual}, expected {reference}", file=sys.stderr)
    return all(results == expected for results in results_by_client.values())


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--count", type=int, default=1000, help="messages to scan")
    parser.add_argument("--train", type=int, default=2000, help="messages to train on")
    parser.add_argument("--agreement", action="store_true", help="needs scripts/unpack-exim")
    parser.add_argument("--no-cpu", action="store_true", help="skip the CPU measurement")
    arguments = parser.parse_args()
    enter_network_namespace()
    corpus = read_index(arguments.corpus)
    middle = len(corpus) // 2
    training = corpus[:middle][-arguments.train :]
    files = [file for _, file in corpus[middle:][: arguments.count]]
    with tempfile.TemporaryDirectory(prefix="spamd-benchmark-") as name:
        directory = Path(name)
        directory.chmod(0o1777)  # Exim and SpamAssassin drop their privileges.
        site = NbmilterFilter(directory / "nbmilter", spamd={"listen": NBMILTER_PORT}, domains=[])
        train_filter(site, training)
        site.start()
        try:
            is_same = not arguments.agreement or compare_verdicts(site, directory, files)
            if not arguments.no_cpu:
                messages = [file.read_bytes() for file in files]
                own_cpu = measure_cpu_per_message(NBMILTER_PORT, site.process.pid, messages)
                peer_cpu = measure_spamassassin(directory / "spamassassin", training, messages)
                print_result(
                    messages=len(messages),
                    nbmilter_cpu_us=own_cpu,
                    spamassassin_cpu_us=peer_cpu,
                    ratio=own_cpu / peer_cpu,
                )
        finally:
            site.stop()
    sys.exit(0 if is_same else "some results differ from those of `score`")


if __name__ == "__main__":
    main()
