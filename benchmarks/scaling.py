"""Measure how the milter's CPU time and memory grow with message size and connections."""

import asyncio
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.common import (
    NbmilterFilter,
    create_argument_parser,
    measure_cpu_seconds,
    measure_tree_memory_mb,
    print_result,
    read_index,
    read_with_crlf,
    train_filter,
)
from benchmarks.milter_client import CONTINUE, MilterClient, encode_message_packets
from benchmarks.synthetic_mail import build_attachment_message, build_html_message


async def run_milter_client(
    port: int, messages: Iterator[bytes], connection_barrier: asyncio.Barrier
) -> None:
    client = await MilterClient.connect(port)
    await connection_barrier.wait()
    for message in messages:
        reply, _ = await client.send_packets(message)
        if reply != CONTINUE:
            raise RuntimeError(f"milter reply is {reply!r}, expected {CONTINUE!r}")
    client.close()


async def measure_load(
    site: NbmilterFilter, messages: list[bytes], count: int, connections: int
) -> dict[str, float]:
    pids, source = [site.process.pid], islice(cycle(map(encode_message_packets, messages)), count)
    start_cpu_seconds, peak_memory_mb, connection_barrier = (
        measure_cpu_seconds(pids),
        0.0,
        asyncio.Barrier(connections),
    )
    clients = asyncio.gather(
        *(run_milter_client(site.port, source, connection_barrier) for _ in range(connections))
    )
    while not clients.done():
        await asyncio.wait([clients], timeout=0.2)
        peak_memory_mb = max(peak_memory_mb, measure_tree_memory_mb(pids))
    await clients
    return {
        "cpu_us": (measure_cpu_seconds(pids) - start_cpu_seconds) / count * 1e6,
        "peak_memory_mb": peak_memory_mb,
    }


async def measure_scaling(site: NbmilterFilter, typical: list[bytes]) -> None:
    for connections in (10, 100, 1000):
        print_result(
            connections=connections, **await measure_load(site, typical, 10_000, connections)
        )
    for megabytes, count in ((0.25, 1000), (2.5, 200), (25, 20)):
        message = build_attachment_message(1, megabytes)
        print_result(attachment_mb=megabytes, **await measure_load(site, [message], count, 4))
    for rows, count in ((400, 1000), (4000, 200), (40_000, 20)):
        message = build_html_message(1, rows)
        print_result(html_mb=len(message) / 1e6, **await measure_load(site, [message], count, 4))


def main() -> None:
    corpus = read_index(create_argument_parser(__doc__).parse_args().corpus)
    with tempfile.TemporaryDirectory() as directory:
        site = NbmilterFilter(Path(directory), thresholds={"quarantine": None})
        site.configure(proxy=None, milter={"listen": site.port})
        train_filter(site, corpus[::2])
        try:
            site.start().http_get("/healthz")
            asyncio.run(measure_scaling(site, [read_with_crlf(file) for _, file in corpus[1::2]]))
        finally:
            site.stop()


if __name__ == "__main__":
    main()
