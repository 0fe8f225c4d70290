"""Send mail through a real Postfix with each filter attached, and print each filter's cost.

Every filter is trained on the even-numbered messages of the corpus. "typical" mail is the
odd-numbered ones, and the other kinds are synthetic. Compare CPU time per message over all of the
filter's processes: on a small machine Postfix itself caps the message rate. Rspamd stores no mail,
so only the setups ending in "-quarantine" have the quarantine enabled.
"""

import re
import smtplib
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    NbmilterFilter,
    create_argument_parser,
    measure_cpu_seconds,
    measure_tree_memory_mb,
    print_result,
    read_index,
    read_with_crlf,
    train_filter,
)
from benchmarks.synthetic_mail import MESSAGE_KINDS
from tests.support.postfix import Postfix, format_smtpd_service

INBOUND_PORT, CLIENT_COUNT, MAX_MESSAGE_COUNT = 2525, 4, 3000
PEER = "rspamd-bayes"
SETUPS = ("none", PEER, "milter", "proxy", "milter-quarantine", "proxy-quarantine")


@contextmanager
def start_filter(
    setup: str, directory: Path, samples: Corpus, dns_server: str | None = None
) -> Iterator[tuple[str, list[int]]]:
    """Start and train the filter of `setup`. Yield its master.cf lines and its process ids.

    With `dns_server`, the filter also checks SPF, DKIM and DMARC.
    """
    if setup == "none":
        yield format_smtpd_service(INBOUND_PORT), []
    elif setup == PEER:
        with peers.run_rspamd(directory, use_rules=False, dns_server=dns_server) as pids:
            train_filter(peers.Rspamd(0), samples)
            yield (
                format_smtpd_service(INBOUND_PORT, smtpd_milters=f"unix:{directory}/milter.sock"),
                pids,
            )
    else:
        site = NbmilterFilter(
            directory, thresholds={} if setup.endswith("-quarantine") else {"quarantine": None}
        )
        site.configure(internal_networks=[])  # Treat the loopback client as external.
        if dns_server:
            site.configure(checks={"enabled": True, "resolver": dns_server})
        if setup.startswith("milter"):
            # A Unix socket, as for Rspamd.
            address = f"unix:{directory}/milter.sock"
            directory.chmod(0o755)
            site.configure(proxy=None, milter={"listen": address})
            services = format_smtpd_service(INBOUND_PORT, smtpd_milters=address)
        else:
            services = format_smtpd_service(
                INBOUND_PORT, smtpd_proxy_filter=f"127.0.0.1:{site.port}"
            )
            services += format_smtpd_service(
                site.upstream_port, smtpd_authorized_xforward_hosts="127.0.0.1"
            )
        train_filter(site, samples)
        try:
            site.start().http_get("/healthz")
            yield services, [site.process.pid]
        finally:
            site.stop()


def send_message(
    message: bytes, recipient: str = "someone@discarded.test", sender: str = "sender@client.test"
) -> float:
    """Send `message` on a new connection, as on a public MX. Return the elapsed seconds."""
    start = time.perf_counter()
    with smtplib.SMTP("127.0.0.1", INBOUND_PORT, "client.test", timeout=120) as client:
        client.sendmail(sender, recipient, message)
    return time.perf_counter() - start


def check_filter_accuracy(setup: str, postfix: Postfix, test_corpus: Corpus) -> None:
    unflagged_counts = {}
    for kind in ("spam", "ham"):
        for file in [file for label, file in test_corpus if label == kind][:20]:
            send_message(read_with_crlf(file), "probe@example.test")
        while postfix.has_queued_mail():
            time.sleep(0.05)
        unflagged_counts[kind] = sum(
            not re.search(rb"(?im)^X-Spam(-Flag)?: yes", m) for m in postfix.read_messages()
        )
        postfix.empty_maildir()
    if unflagged_counts["ham"] - unflagged_counts["spam"] < 8:
        raise RuntimeError(f"{setup} is inaccurate: unflagged of 20 each: {unflagged_counts}")


def measure_setup(
    setup: str, corpus: Corpus, kinds: dict[str, list[bytes]]
) -> dict[str, dict[str, float]]:
    results = {}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        services, pids = stack.enter_context(start_filter(setup, directory, corpus[::2]))
        postfix = stack.enter_context(Postfix("message_size_limit = 50000000\n", services))
        if pids:
            check_filter_accuracy(setup, postfix, corpus[1::2])
        for kind, messages in kinds.items():
            start_cpu_seconds, start = measure_cpu_seconds(pids), time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                latencies = sorted(pool.map(send_message, messages))
            wall_seconds = time.perf_counter() - start
            time.sleep(1.5)  # Include the filter's deferred work.
            results[kind] = {
                "cpu_us": (measure_cpu_seconds(pids) - start_cpu_seconds) / len(messages) * 1e6,
                "memory_mb": measure_tree_memory_mb(pids),
                "messages_per_s": len(messages) / wall_seconds,
                "p50_ms": latencies[len(latencies) // 2] * 1e3,
                "p99_ms": latencies[len(latencies) * 99 // 100] * 1e3,
            }
    return results


def load_messages(kind: str, test_corpus: Corpus) -> list[bytes]:
    if kind == "typical":
        selected = test_corpus[:: max(1, len(test_corpus) // MAX_MESSAGE_COUNT)][:MAX_MESSAGE_COUNT]
        return [read_with_crlf(file) for _, file in selected]
    build_message, count = MESSAGE_KINDS[kind]
    return [build_message(number) for number in range(count)]


def print_summary(
    kind: str, setup: str, runs: Sequence[dict[str, dict[str, dict[str, float]]]]
) -> None:
    """Each ratio is taken within a run, and the median of the runs is printed."""
    rows = []
    for run in runs:
        row, peer, baseline = dict(run[setup][kind]), run[PEER][kind], run["none"][kind]
        if setup not in ("none", PEER):
            row["cpu_to_peer"] = row["cpu_us"] / peer["cpu_us"]
            row["memory_to_peer"] = row["memory_mb"] / peer["memory_mb"]
            if kind == "typical":  # The other kinds have too few messages for a steady p99.
                added = row["p99_ms"] - baseline["p99_ms"], peer["p99_ms"] - baseline["p99_ms"]
                row["added_p99_to_peer"] = added[0] / added[1]
        rows.append(row)
    print_result(
        mail=kind, setup=setup, **{key: median(row[key] for row in rows) for key in rows[0]}
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--plus", type=Path, nargs="+", default=[], help="more corpora to mix in")
    parser.add_argument("--setups", nargs="+", choices=SETUPS[2:], default=SETUPS[2:])
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=["typical", *MESSAGE_KINDS],
        default=["typical", *MESSAGE_KINDS],
    )
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    peers.enter_network_namespace()
    corpus = [row for path in (args.corpus, *args.plus) for row in read_index(path)]
    kinds = {kind: load_messages(kind, corpus[1::2]) for kind in args.kinds}
    setups = [*SETUPS[:2], *args.setups]
    runs = [
        {setup: measure_setup(setup, corpus, kinds) for setup in setups} for _ in range(args.runs)
    ]
    for kind in kinds:
        for setup in setups:
            print_summary(kind, setup, runs)


if __name__ == "__main__":
    main()
