"""Send distinct messages to the milter during corrections, reloads, worker kills and DNS outages.

The run has 24 rounds. Each has one disruption and ends with a line of counts and memory. Only the
newest of two workers is killed, so that a leak accumulates in the other.

The exit status is 1 if a message is lost or gets a 5xx, a correction is not stored, or memory
grows by over 10% from the second quarter of the run to the last. It needs nsd, and about 2 GB in
the temporary directory for 1,000,000 messages.
"""

import argparse
import asyncio
import os
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import cycle, dropwhile, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import uvloop

from benchmarks import milter_client
from benchmarks.checks import build_records
from benchmarks.common import NbmilterFilter, measure_cpu_seconds, print_result, read_process_tree
from benchmarks.milter_client import MilterClient, encode_connect_packets, encode_message_packets
from nbmilter.demo.sample import DOMAIN, generate_sample_message
from tests.support.basics import find_free_port, wait_until
from tests.support.dns import DkimSigner, DnsServer
from tests.support.mail import RECIPIENT
from tests.support.processes import measure_memory_mb

ROUND_COUNT = 24
WORKER_COUNT = 2
CONNECTION_COUNT = 16
MESSAGES_PER_CONNECTION = 100
TEMPLATE_COUNT = 500
SPAM_INTERVAL = 20
SIGNATURE_INTERVAL = 7
MESSAGES_PER_DOMAIN = 10
MAX_CORRECTION_INTERVAL = 1999  # Coprime with SPAM_INTERVAL, so both labels are submitted.
DNS_OUTAGE_SECONDS = 2
RETRY_DELAY_SECONDS = 0.1
MESSAGE_TIMEOUT_SECONDS = 120
MAX_MEMORY_GROWTH = 0.1
CHECK_RESULTS = ("spf=pass", "dkim=pass", "spf=temperror")

type Label = Literal["ham", "spam"]


class SoakError(Exception):
    pass


class Message(NamedTuple):
    label: Label
    sender: str
    content: bytes


class MessageFactory:
    """Builds a message from its index, so that none has to be stored for verification."""

    def __init__(self, signer: DkimSigner) -> None:
        self._templates = {
            label: [
                generate_sample_message(label, 10_000 + index).partition(b"\r\nSubject:")[2]
                for index in range(TEMPLATE_COUNT)
            ]
            for label in ("ham", "spam")
        }
        # The signature covers the body but not the Message-ID, so it is computed only once.
        self._signing_sender = f"news@{signer.domain}"
        self._signed_template = signer.sign(
            f"From: {self._signing_sender}\r\nSubject: Minutes\r\n\r\nSee the agenda.\r\n".encode(),
            include_headers=[b"from", b"subject"],
        )

    def build_message(self, index: int) -> Message:
        label: Label = "ham" if index % SPAM_INTERVAL else "spam"
        id_field = f"Message-ID: {format_message_id(index)}\r\n".encode()
        if label == "ham" and index % SIGNATURE_INTERVAL == 0:
            return Message(label, self._signing_sender, id_field + self._signed_template)
        sender = f"user{index}@sender{index // MESSAGES_PER_DOMAIN}.example"
        template = self._templates[label][index // SPAM_INTERVAL % TEMPLATE_COUNT]
        subject, body = template.partition(b"\r\n")[0], template.partition(b"\r\n\r\n")[2]
        fields = f"From: {sender}\r\nTo: {RECIPIENT}\r\n".encode()
        content = b"%b%bSubject:%b %d\r\n\r\n%bReference r%x\r\n"
        return Message(label, sender, content % (id_field, fields, subject, index, body, index))


def format_message_id(index: int) -> str:
    return f"<{index}@soak.example>"


class LoadGenerator:
    """Sends messages as Postfix would: a 4xx or a closed connection causes a retry."""

    def __init__(self, site: NbmilterFilter, factory: MessageFactory) -> None:
        self._site, self._factory = site, factory
        self.counts: Counter[str] = Counter()
        self.discarded_indices: set[int] = set()
        self.retried_indices: set[int] = set()
        self.round_seconds: list[float] = []

    async def run_round(self, indices: range, disrupt: Callable[[], None]) -> None:
        """Send `indices`, and call `disrupt` in a thread after the first quarter of them."""

        def iter_indices() -> Iterator[int]:
            for offset, index in enumerate(indices):
                if offset == len(indices) // 4:
                    group.create_task(asyncio.to_thread(disrupt))
                if offset % MAX_CORRECTION_INTERVAL == 0:
                    self._submit_correction(index)
                yield index

        source, start_time = iter_indices(), time.perf_counter()
        async with asyncio.TaskGroup() as group:
            await asyncio.wait(
                [group.create_task(self._run_client(source)) for _ in range(CONNECTION_COUNT)]
            )
            self.round_seconds.append(time.perf_counter() - start_time)

    def _submit_correction(self, index: int) -> None:
        label, _, content = self._factory.build_message(index)
        (self._site.state_dir / "feedback" / label / f"{index}.eml").write_bytes(content)
        self.counts["corrections"] += 1

    async def _run_client(self, source: Iterator[int]) -> None:
        client = None
        for sent_count, index in enumerate(source, 1):
            try:
                async with asyncio.timeout(MESSAGE_TIMEOUT_SECONDS):
                    client = await self._send_until_accepted(client, index)
            except TimeoutError:
                raise SoakError(
                    f"message {index} was not accepted within {MESSAGE_TIMEOUT_SECONDS} s"
                ) from None
            if sent_count % MESSAGES_PER_CONNECTION == 0:
                client.close()
                client = None
        if client:
            client.close()

    async def _send_until_accepted(self, client: MilterClient | None, index: int) -> MilterClient:
        """Return the open connection on which message `index` was accepted."""
        _, sender, content = self._factory.build_message(index)
        packets = encode_connect_packets(sender.partition("@")[2], f"192.0.2.{index % 254 + 1}")
        packets += encode_message_packets(content, sender, RECIPIENT)
        while True:
            try:
                client = client or await MilterClient.connect(self._site.port)
                if self._record_reply(index, *await client.send_packets(packets)):
                    return client
            except ConnectionError, asyncio.IncompleteReadError:
                if client:
                    client.close()
                client = None
            self.counts["retries"] += 1
            self.retried_indices.add(index)
            await asyncio.sleep(RETRY_DELAY_SECONDS)

    def _record_reply(self, index: int, reply: bytes, headers: bytes) -> bool:
        """Return False for a 4xx. Raise SoakError for a 5xx, or delivery without a score."""
        if reply.startswith((milter_client.TEMPFAIL, milter_client.REPLY_CODE + b"4")):
            return False
        if reply == milter_client.DISCARD:
            self.counts["quarantined"] += 1
            self.discarded_indices.add(index)
        elif reply != milter_client.CONTINUE:
            raise SoakError(f"message {index} got {reply!r}, expected continue, discard or a 4xx")
        elif b"X-Spam-Status" not in headers or b"NOT_SCORED" in headers:
            raise SoakError(f"message {index} was delivered without a score: {headers!r}")
        else:
            self.counts["delivered"] += 1
            self.counts.update(result for result in CHECK_RESULTS if result.encode() in headers)
        return True


def create_disruptions(
    site: NbmilterFilter, dns_server: DnsServer
) -> dict[str, Callable[[], None]]:
    spam_thresholds = cycle((4.5, 5.0))
    dns_pids = list(read_process_tree([dns_server.pid]))

    def reload_settings() -> None:
        site.reload(thresholds={"spam": next(spam_thresholds)})

    def kill_newest_worker() -> None:
        pid = site.list_child_pids()[-1]
        os.kill(pid, signal.SIGKILL)
        wait_until(
            lambda: len(set(site.list_child_pids()) - {pid}) == WORKER_COUNT + 1,
            f"the replacement of worker {pid}",
        )

    def suspend_dns_server() -> None:
        try:
            for pid in dns_pids:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(DNS_OUTAGE_SECONDS)
        finally:
            for pid in dns_pids:
                os.kill(pid, signal.SIGCONT)

    return {
        "reload": reload_settings,
        "worker_kill": kill_newest_worker,
        "dns_outage": suspend_dns_server,
    }


def verify_quarantine(
    site: NbmilterFilter, factory: MessageFactory, generator: LoadGenerator
) -> Iterator[str]:
    """Yield an error for each difference between the milter's replies and the quarantine."""
    stored_ids: dict[str, list[str]] = {}
    for row in site.list_quarantined():
        stored_ids.setdefault(row["message_id"], []).append(row["id"])
    for index in sorted(generator.discarded_indices | generator.retried_indices):
        quarantine_ids = stored_ids.pop(format_message_id(index), [])
        if index in generator.discarded_indices and not quarantine_ids:
            yield f"message {index} is lost: it was discarded, and is not in the quarantine"
        if index not in generator.retried_indices and len(quarantine_ids) > 1:
            yield f"message {index} was sent once, and quarantined {len(quarantine_ids)} times"
        for quarantine_id in quarantine_ids:
            path = site.state_dir / "quarantine" / "new" / quarantine_id
            if not path.exists() or path.read_bytes() != factory.build_message(index).content:
                yield f"the quarantine file of message {index} is missing or differs from it"
    for message_id in stored_ids:
        yield f"message {message_id} was delivered, and is also in the quarantine"


def verify_counts(site: NbmilterFilter, counts: Counter[str], message_count: int) -> Iterator[str]:
    if (accepted_count := counts["delivered"] + counts["quarantined"]) != message_count:
        yield f"{accepted_count} messages were accepted, expected {message_count}"
    for name in ("quarantined", "retries", *CHECK_RESULTS):
        if not counts[name]:
            yield f"the count of {name} is 0, so the run did not cover it"
    feedback_directory = site.state_dir / "feedback"
    wait_until(
        lambda: not any(any((feedback_directory / label).iterdir()) for label in ("ham", "spam")),
        "empty feedback directories",
        timeout=MESSAGE_TIMEOUT_SECONDS,
    )
    rows = site.run_json("lessons", "list", "--source", "feedback")
    if len(rows) != counts["corrections"]:
        yield f"{len(rows)} corrections are stored, expected {counts['corrections']}"


def run_soak(
    site: NbmilterFilter, dns_server: DnsServer, factory: MessageFactory, message_count: int
) -> list[str]:
    """Run all rounds against the started `site`, and return the errors."""
    generator = LoadGenerator(site, factory)
    boundaries = (message_count * number // ROUND_COUNT for number in range(ROUND_COUNT + 1))
    disruptions = islice(cycle(create_disruptions(site, dns_server).items()), ROUND_COUNT)
    persistent_pids = site.list_child_pids()[:-1]
    start_cpu_seconds = measure_cpu_seconds([site.process.pid])
    start_client_seconds = time.process_time()
    memory_samples_mb = []
    for (start, stop), (name, disrupt) in zip(pairwise(boundaries), disruptions, strict=True):
        uvloop.run(generator.run_round(range(start, stop), disrupt))
        child_pids = site.list_child_pids()
        if exited_pids := set(persistent_pids) - set(child_pids):
            return [f"processes {sorted(exited_pids)} exited without being killed"]
        # This omits the trainer, a grandchild that exits after each full fit.
        memory_samples_mb.append(measure_memory_mb([site.process.pid, *child_pids]))
        print_result(
            messages=stop,
            disruption=name,
            messages_per_second=(stop - start) / generator.round_seconds[-1],
            memory_mb=memory_samples_mb[-1],
            services_mb=measure_memory_mb(persistent_pids[:1]),
            oldest_worker_mb=measure_memory_mb(persistent_pids[1:2]),
            retries=generator.counts["retries"],
        )
    quarter = ROUND_COUNT // 4
    growth = median(memory_samples_mb[-quarter:]) / median(
        memory_samples_mb[quarter : -2 * quarter]
    )
    growth -= 1
    cpu_seconds = measure_cpu_seconds([site.process.pid]) - start_cpu_seconds
    print_result(
        **generator.counts,
        messages_per_second=message_count / sum(generator.round_seconds),
        daemon_cpu_us=cpu_seconds / message_count * 1e6,
        client_cpu_us=(time.process_time() - start_client_seconds) / message_count * 1e6,
        memory_growth=growth,
    )
    errors = [
        *verify_quarantine(site, factory, generator),
        *verify_counts(site, generator.counts, message_count),
    ]
    if growth > MAX_MEMORY_GROWTH:
        errors.append(f"memory grew by {growth:.1%}, expected at most {MAX_MEMORY_GROWTH:.0%}")
    return errors


def read_first_traceback(site: NbmilterFilter) -> str:
    """The log has a line for each message, so it is not read into memory."""
    with (site.directory / "log").open(errors="replace") as file:
        return "".join(islice(dropwhile(lambda line: "Traceback" not in line, file), 40))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--messages", type=int, default=1_000_000, help="at least 2,400")
    message_count = parser.parse_args().messages
    if message_count < 100 * ROUND_COUNT:
        parser.error(f"--messages is {message_count}, expected at least {100 * ROUND_COUNT}")
    signer = DkimSigner("signer.example")
    records = [*build_records(signer), ("*.example", "TXT", "v=spf1 ip4:192.0.2.0/24 -all")]
    with tempfile.TemporaryDirectory() as directory, DnsServer(records, ttl=60) as dns_server:
        site = NbmilterFilter(Path(directory), workers=WORKER_COUNT, proxy=None)
        site.configure(
            milter={
                "listen": site.port,
                "upstream": site.upstream_port,
                "reinjection": find_free_port(),
            },
            checks={"enabled": True, "resolver": dns_server.address, "timeout": "1s"},
            domains=[DOMAIN],
            internal_networks=[],
        )
        site.train()
        try:
            site.start()
            errors = run_soak(site, dns_server, MessageFactory(signer), message_count)
        except* SoakError as group:
            errors = list(map(str, group.exceptions))
        finally:
            site.stop()
        if traceback := read_first_traceback(site):
            errors.append(f"the daemon logged: {traceback}")
        file_bytes = sum(path.lstat().st_blocks * 512 for path in site.directory.rglob("*"))
        peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print_result(disk_mb=file_bytes / 2**20, client_peak_mb=peak_kb / 1024, errors=len(errors))
    sys.exit("\n".join(errors) or 0)


if __name__ == "__main__":
    main()
