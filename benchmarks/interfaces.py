"""CPU per message of the milter, spamd, the scan API and quarantining, and of Rspamd's /checkv2.

The clients connect directly, without Postfix. Both filters train on the even-numbered messages of
the corpus, and "typical" mail is the odd-numbered ones. "spam" is those of them that score at
least 9, and only that kind has a row for quarantining. Needs root, Rspamd and Redis.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    NbmilterFilter,
    create_argument_parser,
    measure_cpu_seconds,
    print_result,
    read_index,
    read_with_crlf,
    train_filter,
)
from benchmarks.milter_client import CONTINUE, DISCARD, MilterClient, encode_message_packets
from benchmarks.synthetic_mail import MESSAGE_KINDS
from tests.support.api import ApiClient

CLIENT_COUNT, SPAMD_PORT = 4, 783
PEER = "rspamd-checkv2"
DELIVERED_RECIPIENT, QUARANTINED_RECIPIENT = "delivered@example.test", "quarantined@example.test"
DEFERRED_WORK_SECONDS = 1.5  # The journal is written and indexed within this time.

type Client = Callable[[Iterator[bytes]], Awaitable[None]]


class Interface(NamedTuple):
    client: Client
    pids: Sequence[int]


async def send_to_milter(
    port: int, recipient: str, expected_reply: bytes, messages: Iterator[bytes]
) -> None:
    client = await MilterClient.connect(port)
    for message in messages:
        reply, _ = await client.send_packets(encode_message_packets(message, recipient=recipient))
        if reply != expected_reply:
            raise RuntimeError(f"milter reply is {reply!r}, expected {expected_reply!r}")
    client.close()


async def send_to_spamd(messages: Iterator[bytes]) -> None:
    for message in messages:
        reader, writer = await asyncio.open_connection("127.0.0.1", SPAMD_PORT)
        writer.write(b"CHECK SPAMC/1.5\r\nContent-length: %d\r\n\r\n%b" % (len(message), message))
        if b"\r\nSpam: " not in (reply := await reader.read()):
            raise RuntimeError(f"spamd reply has no verdict: {reply!r}")
        writer.close()


async def post_messages(url: str, headers: dict[str, str], messages: Iterator[bytes]) -> None:
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        for message in messages:
            async with session.post(url, data=aiohttp.BytesPayload(message)) as response:
                if "score" not in (reply := await response.json()):
                    raise RuntimeError(f"reply of {url} has no score: {reply!r}")


def measure_cpu_per_message(interface: Interface, messages: Sequence[bytes]) -> float:
    """Return the microseconds of the server's whole process tree, after a warm-up."""

    async def send_messages(source: Iterator[bytes]) -> None:
        await asyncio.gather(*(interface.client(source) for _ in range(CLIENT_COUNT)))

    asyncio.run(send_messages(iter(messages[:CLIENT_COUNT])))
    start_seconds = measure_cpu_seconds(interface.pids)
    asyncio.run(send_messages(iter(messages)))
    time.sleep(DEFERRED_WORK_SECONDS)
    return (measure_cpu_seconds(interface.pids) - start_seconds) / len(messages) * 1e6


def compare_interfaces(
    kind: str, interfaces: dict[str, Interface], messages: Sequence[bytes], run_count: int
) -> None:
    """Each ratio is taken within a run, and the median of the runs is printed."""
    runs = [
        {name: measure_cpu_per_message(each, messages) for name, each in interfaces.items()}
        for _ in range(run_count)
    ]
    for name in interfaces:
        print_result(
            mail=kind,
            interface=name,
            cpu_us=median(run[name] for run in runs),
            cpu_to_milter=median(run[name] / run["milter"] for run in runs),
            cpu_to_peer=median(run[name] / run[PEER] for run in runs),
        )


def load_messages(kind: str, site: NbmilterFilter, corpus: Corpus, max_count: int) -> list[bytes]:
    if kind in MESSAGE_KINDS:
        build_message, count = MESSAGE_KINDS[kind]
        return [build_message(number) for number in range(min(count, max_count))]
    files = [file for _, file in corpus]
    if kind == "spam":
        # With a margin, because `score` has no envelope.
        rows = site.run_json("score", *files)
        files = [file for file, row in zip(files, rows, strict=True) if row["score"] >= 9]
    return [read_with_crlf(file) for file in files[:: len(files) // max_count + 1]]


def main() -> None:
    parser = create_argument_parser(__doc__)
    kinds = ["typical", "spam", *MESSAGE_KINDS]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--count", type=int, default=2000, help="maximum messages of each kind")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    peers.enter_network_namespace()
    corpus = read_index(arguments.corpus)
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryDirectory() as rspamd_directory,
        peers.run_rspamd(Path(rspamd_directory), use_rules=False) as rspamd_pids,
    ):
        train_filter(peers.Rspamd(0), corpus[::2])
        site = NbmilterFilter(Path(directory), proxy=None, internal_networks=[], domains=[])
        site.configure(milter={"listen": site.port}, spamd={"listen": SPAMD_PORT})
        site.configure(recipients={DELIVERED_RECIPIENT: {"quarantine": None}})
        train_filter(site, corpus[::2])
        secret = ApiClient.create(site).secret
        try:
            pids = [site.start().process.pid]
            api_url = f"http://127.0.0.1:{site.http_port}/api/v1/scan"
            api_headers = {"Authorization": f"Bearer {secret}"}
            peer_url = f"http://127.0.0.1:{peers.RSPAMD_HTTP_PORT}/checkv2"
            milter = partial(send_to_milter, site.port)
            interfaces = {
                PEER: Interface(partial(post_messages, peer_url, {}), rspamd_pids),
                "milter": Interface(partial(milter, DELIVERED_RECIPIENT, CONTINUE), pids),
                "spamd": Interface(send_to_spamd, pids),
                "api": Interface(partial(post_messages, api_url, api_headers), pids),
            }
            quarantine = Interface(partial(milter, QUARANTINED_RECIPIENT, DISCARD), pids)
            for kind in arguments.kinds:
                compare_interfaces(
                    kind,
                    interfaces | ({"milter-quarantine": quarantine} if kind == "spam" else {}),
                    load_messages(kind, site, corpus[1::2], arguments.count),
                    arguments.runs,
                )
        finally:
            site.stop()


if __name__ == "__main__":
    main()
