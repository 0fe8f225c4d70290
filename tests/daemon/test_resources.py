"""Memory, descriptors and tasks stay bounded, whatever clients do."""

import asyncio
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.sockets import open_listening_sockets
from nbmilter.daemon.worker import run_worker
from nbmilter.protocol.milter import encode_packet
from nbmilter.storage import open_store
from tests.support.basics import find_free_port
from tests.support.deployment import RawSmtpClient
from tests.support.mail import make_gtube, make_ham
from tests.support.processes import count_open_descriptors, measure_memory_mb

pytestmark = pytest.mark.slow

LARGE_BODY = b"x" * 60_000 + b"\r\n"
SMTP_STEPS = [
    b"EHLO a\r\n",
    b"MAIL FROM:<>\r\n",
    b"RCPT TO:<a@b>\r\n",
    b"DATA\r\n",
    make_ham() + LARGE_BODY * 6,
    b".\r\n",
]
MILTER_STEPS = [
    encode_packet(b"O", struct.pack(">III", 6, 0x1FF, 0x1FFFFF)),
    encode_packet(b"C", b"[192.0.2.1]\x004\0\x19192.0.2.1\0"),
    encode_packet(b"M", b"<>\0"),
    encode_packet(b"R", b"<a@b>\0"),
    encode_packet(b"L", b"Subject\0 hi\0"),
    encode_packet(b"B", LARGE_BODY) * 6,
    encode_packet(b"E"),
]


async def send_and_abort(port, data):
    with suppress(ConnectionError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(data)
        with suppress(TimeoutError):
            await asyncio.wait_for(reader.read(), 0.02)
        writer.transport.abort()


@pytest.mark.parametrize("listener_name", ["proxy", "milter"])
def test_descriptors_and_tasks_return_to_their_baseline(
    site, receiver, listener_name, caplog, monkeypatch
):
    monkeypatch.setattr("nbmilter.delivery.routes._POOL_SECONDS", 0.1)
    site.configure(milter={"listen": find_free_port()})
    settings, rng = site.settings, random.Random(listener_name)
    open_store(settings).close()
    address = getattr(settings, listener_name).listen
    steps = SMTP_STEPS if listener_name == "proxy" else MILTER_STEPS
    prefixes = [b"".join(steps[:count]) for count in range(len(steps) + 1)]
    invalid_inputs = [
        rng.randbytes(9),
        encode_packet(rng.randbytes(1), rng.randbytes(5)),
        b"\n" * 3,
    ]
    invalid_inputs += [
        encode_packet(bytes([command]), rng.randbytes(3)) for command in b"ABCDEHKLMOR"
    ]

    def count_resources():
        return count_open_descriptors("self"), len(asyncio.all_tasks())

    async def run_scenario():
        stop = asyncio.Event()
        listeners = {listener_name: open_listening_sockets(address, listener_name)[0]}
        worker = asyncio.create_task(
            run_worker(ReloadableSettings(None, settings), listeners, stop)
        )
        await send_and_abort(address.port, prefixes[-1])
        await asyncio.sleep(1)  # The journal opens its database with its first batch.
        baseline = count_resources()
        for prefix in prefixes:
            await asyncio.gather(
                *(
                    send_and_abort(address.port, prefix + invalid_input)
                    for invalid_input in [b"", *invalid_inputs]
                )
            )
        async with asyncio.timeout(20):
            while any(  # noqa: ASYNC110
                now > before for now, before in zip(count_resources(), baseline, strict=True)
            ):
                await asyncio.sleep(0.05)
        stop.set()
        await worker

    asyncio.run(run_scenario())
    assert [record for record in caplog.records if record.exc_info] == []


def send_50_megabytes(port, number):
    with RawSmtpClient(port) as client:
        for command in ("MAIL FROM:<>", "RCPT TO:<a@b>", "DATA"):
            client.send_command(command)
        client.send(make_gtube() if number % 2 else make_ham())
        for _ in range(50):
            client.send((b"x" * 998 + b"\r\n") * 1000)
        client.send(b".\r\n")
        return client.getreply()[0]


def test_concurrent_large_messages_are_spooled_to_disk(site, receiver):
    receiver.stores_content = False
    site.start().http_get("/healthz")
    pids, peak, small_count = [site.process.pid, *site.list_child_pids()], 0, 0
    with ThreadPoolExecutor(20) as pool:
        large = [pool.submit(send_50_megabytes, site.port, number) for number in range(20)]
        while not all(future.done() for future in large):
            site.send(make_ham())
            peak, small_count = max(peak, measure_memory_mb(pids)), small_count + 1
    assert [future.result() for future in large] == [250] * 20
    print(f"{peak:.0f} MB at most, and {small_count} small messages meanwhile")
    assert peak < 300
    assert small_count > 3
    site.run("quarantine", "delete", *(entry["id"] for entry in site.list_quarantined()))


def test_connections_over_the_limit_are_deferred(site):
    site.configure(limits={"connections": 2})
    site.start()
    with (
        RawSmtpClient(site.port),
        RawSmtpClient(site.port),
        socket.create_connection(("127.0.0.1", site.port)) as third,
    ):
        assert third.recv(100).startswith(b"421 ")
