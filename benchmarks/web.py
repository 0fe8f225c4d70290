"""Time the console and `trace` on a large site and on one a tenth its size, in one run.

    python -m benchmarks.web [--rows 1000000] [--postgresql SMALL_URL LARGE_URL]

Exits with 1 if anything takes over 3 times as long on the large site, or if the console's use
makes mail's median latency over 1.5 times as long. The databases must be empty.
"""

import multiprocessing
import os
import smtplib
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from datetime import date, timedelta
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlencode

import click

from benchmarks.common import measure_wall_seconds
from benchmarks.web_fixture import WORDS, PopulatedSite
from nbmilter.auth.tokens import TokenPurpose, TokenSigner, create_sign_in_link
from nbmilter.mail.parser import GTUBE
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.traces import find_message_traces
from tests.support.receiver import Receiver

MAX_SLOWDOWN = 3
MAX_MAIL_SLOWDOWN = 1.5
LATENCY_ROUNDS = 10
# A known limit, exempt from MAX_SLOWDOWN: frequent terms that share no row are scanned in full.
NO_OVERLAP = "journal, no overlap *"

Job = Callable[[], object]


def create_jobs(site: PopulatedSite) -> dict[str, Job]:
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )
    browser.open(create_sign_in_link(site.settings, site.store)).close()
    url = site.settings.http.local_url

    def create_page_job(path: str, **query: object) -> Job:
        return lambda: browser.open(f"{url}/{path}?{urlencode(query)}").read()

    def create_trace_job(*arguments: str) -> Job:
        return partial(site.run_subprocess, "trace", *arguments)

    oldest_entry, day = site.oldest_entry, date.today() - timedelta(days=20)
    cursor = site.store.review.search_messages(
        "", confirmed=False, order="highest", size=500
    ).next_cursor
    token = TokenSigner(site.store).sign(TokenPurpose.RECIPIENT, "desk7@example.org")
    searches = {
        "a common word": WORDS[0],
        "a rare word": WORDS[2000],
        "two words": f"{WORDS[5]} {WORDS[9]}",
        "no match": "absent",
        "a recipient": "to:desk7@example.org",
    }
    return {
        "overview": create_page_job(""),
        "overview, 30 days": create_page_job("", days=30),
        "quarantine": create_page_job("quarantine"),
        "quarantine, newest": create_page_job("quarantine", order="newest"),
        "quarantine, highest": create_page_job("quarantine", order="highest"),
        "quarantine, a late page": create_page_job("quarantine", after=cursor),
        "quarantine, confirmed": create_page_job("quarantine", show="confirmed"),
        **{
            f"quarantine, {name}": create_page_job("quarantine", q=text)
            for name, text in searches.items()
        },
        "message": create_page_job("message", id=site.quarantine_id),
        "a recipient's list": create_page_job("my/", token=token),
        "thresholds": create_page_job("thresholds", quarantine=7),
        "lessons": create_page_job("lessons"),
        "compare": create_page_job("compare"),
        "journal": create_page_job("journal"),
        **{
            f"journal, {name}": create_page_job("journal", q=text)
            for name, text in searches.items()
        },
        "journal, a Message-ID": create_page_job("journal", q=oldest_entry.message_id),
        "journal, a past day": create_page_job("journal", since=day, until=day),
        "journal, scores": create_page_job("journal", min_score=4.5, max_score=5.5),
        "journal, an action": create_page_job("journal", action="flagged"),
        "journal, action and scores": create_page_job("journal", action="delivered", min_score=8),
        NO_OVERLAP: create_page_job("journal", action="delivered", q="reached"),
        "trace, a queue id": create_trace_job(oldest_entry.queue_id),
        "trace, a word": create_trace_job(WORDS[0]),
        "trace, without start-up": lambda: find_message_traces(
            site.store, JournalFilter(WORDS[0]), limit=11
        ),
    }


def compare_sizes(small: dict[str, Job], large: dict[str, Job]) -> bool:
    print(f"\n{'Median ms':<28}{'a tenth':>9}{'full':>9}{'ratio':>7}")
    ratios = []
    for name in small:
        pairs = [
            (measure_wall_seconds(small[name]), measure_wall_seconds(large[name])) for _ in range(7)
        ]
        small_ms, large_ms = (1000 * median(times) for times in zip(*pairs, strict=True))
        if name != NO_OVERLAP:
            ratios.append(large_ms / small_ms)
        print(f"{name:<28}{small_ms:>9.1f}{large_ms:>9.1f}{large_ms / small_ms:>7.2f}")
    print("* A known limit, exempt from the slowdown check.")
    return max(ratios) <= MAX_SLOWDOWN


def compare_latency(site: PopulatedSite, jobs: dict[str, Job]) -> bool:
    """Compare mail latency with the console idle and with one client requesting continuously."""
    pages = [job for name, job in jobs.items() if not name.startswith("trace")]
    messages = {
        "delivered": site.build_message("agenda minutes"),
        "quarantined": site.build_message(GTUBE),
    }
    times: dict[tuple[str, bool], list[float]] = {}

    def request_pages() -> None:
        os.nice(19)  # A real browser would use another machine's CPU.
        for job in cycle(pages):
            job()

    with smtplib.SMTP("127.0.0.1", site.port) as smtp:
        for is_busy in (False, True) * LATENCY_ROUNDS:
            reader = multiprocessing.get_context("fork").Process(target=request_pages, daemon=True)
            if is_busy:
                reader.start()
            for kind, message in [*messages.items()] * 200:
                send = partial(smtp.sendmail, "news@shop.example", "desk1@example.org", message)
                times.setdefault((kind, is_busy), []).append(1000 * measure_wall_seconds(send))
            if is_busy:
                assert reader.is_alive(), "a page failed"
                reader.terminate()
                reader.join()
    print(f"\n{'Mail latency, ms':<28}{'idle':>9}{'busy':>9}{'ratio':>7}")
    ratios = []
    for kind in messages:
        for percentile in (50, 99):
            idle, busy = (quantiles(times[kind, b], n=100)[percentile - 1] for b in (False, True))
            print(f"{f'{kind}, p{percentile}':<28}{idle:>9.2f}{busy:>9.2f}{busy / idle:>7.2f}")
            ratios.append(busy / idle)
    return max(ratios[::2]) <= MAX_MAIL_SLOWDOWN


def measure_retention(site: PopulatedSite) -> None:
    start, delete_before = time.process_time(), site.store.journal.delete_before
    rows = sum(delete_before(time.time(), limit=500) for _ in range(40))
    print(f"\nDeleting a journal row: {1e6 * (time.process_time() - start) / rows:.1f} us of CPU")


@click.command(help=__doc__)
@click.option("--rows", type=click.IntRange(100_000), default=1_000_000)
@click.option("--postgresql", nargs=2, metavar="SMALL_URL LARGE_URL")
def main(rows: int, postgresql: tuple[str, str] | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        sites = []
        for size, url in zip((rows // 10, rows), postgresql or (None, None), strict=True):
            sites.append(site := PopulatedSite(Path(directory, str(size)), url))
            costs = site.populate_journal(size)
            site.populate_quarantine(size // 10)
            site.populate_samples()
            if url:  # In production, autovacuum would have analyzed the tables.
                with site.store.database.begin_transaction() as connection:
                    connection.exec_driver_sql("ANALYZE")
            cost_summary = ", ".join(f"{1e6 * cost:.1f} us in {n:,}s" for n, cost in costs.items())
            print(f"{size:,} journal rows, {size // 10:,} quarantined. CPU per row: {cost_summary}")
        if not postgresql:
            print(f"SQLite file: {site.store.database.sqlite_path.stat().st_size >> 20:,} MB")
        with ExitStack() as stack:
            receiver = Receiver(sites[1].upstream_port)
            receiver.stores_content = False
            stack.callback(receiver.stop)
            for site in sites:
                stack.callback(site.stop)
                site.start()
            small, large = map(create_jobs, sites)
            results = compare_sizes(small, large), compare_latency(sites[1], large)
        measure_retention(sites[1])
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
