"""Fault injection: the daemon is killed, Postfix restarts, the disk fills, the store stalls.

FAULT_RUN_MESSAGES=5000 selects the long run.
"""

import os
import random
import re
import signal
import smtplib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import PLACEMENTS, start_deployment
from tests.support.mail import GTUBE, get_header_values, make_gtube, make_ham
from tests.support.processes import mount_small_disk
from tests.support.stalls import lock_quarantine

MESSAGE_COUNT = int(os.environ.get("FAULT_RUN_MESSAGES", "300"))
ROUND_COUNT = max(1, MESSAGE_COUNT // 500)
LENIENT, DEFAULT, EXEMPT = "lenient@example.test", "inbox@example.test", "postmaster@example.test"
THRESHOLDS = {LENIENT: {"quarantine": None}, EXEMPT: {"spam": None, "quarantine": None}}
MAIN_CF = "smtpd_client_connection_count_limit = 0\n"
CONSTANTS = {"nbmilter.filtering.quarantine_writer.WRITE_TIMEOUT_SECONDS": 2}


def build_message(number):
    """Ham or spam, for recipients with up to three different dispositions. Some are spooled."""
    generator = random.Random(number)
    content = generator.choice([make_ham(number), make_gtube(f"Spam {number}")])
    padding = b"." * 70 + b"\r\n"
    content += padding * generator.choices([0, 100, 5000], [20, 10, 1])[0]
    recipients = generator.sample([DEFAULT, LENIENT, EXEMPT], generator.randint(1, 3))
    return b"X-Number: %d\r\n" % number + content, recipients


class RetryingSender:
    """Retries each message until it gets a final reply, as an MTA does."""

    def __init__(self, mx):
        self.mx = mx
        self.reply_codes = Counter()
        self.stop_event = threading.Event()

    def send(self, number):
        content, recipients = build_message(number)
        while not self.stop_event.is_set():
            try:
                code = self.mx.send(content, [f"<{address}>" for address in recipients])
            except smtplib.SMTPResponseException as error:
                code = error.smtp_code
            except OSError:
                code = 0
            self.reply_codes[code] += 1
            if code == 250 or code >= 500:
                return
            time.sleep(0.05)


def kill_daemon(mx, disk):
    mx.site.process.kill()
    mx.site.process.wait()
    mx.site.start()


def kill_worker(mx, disk):
    wait_until(lambda: len(mx.site.list_child_pids()) == 3)
    with suppress(ProcessLookupError):
        os.kill(mx.site.list_child_pids()[-1], signal.SIGKILL)


def restart_postfix(mx, disk):
    mx.postfix.restart()


def free_full_disk(mx, disk):
    def has_failed():
        mx.postfix.run("postqueue", "-f")
        return "storage failed" in mx.site.read_log()

    wait_until(has_failed, "a write to fail on the full disk")
    disk.free()


def wait_for_write_timeout(mx, disk):
    def has_timed_out():
        mx.postfix.run("postqueue", "-f")
        return "quarantine write timed out" in mx.site.read_log()

    wait_until(has_timed_out, "a write to time out")


def flush_and_check_empty(postfix):
    postfix.run("postqueue", "-f")
    return not postfix.has_queued_mail()


@pytest.mark.timeout(180 + MESSAGE_COUNT)
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_fault_injection_loses_no_accepted_message(placement, tmp_path):
    faults = [kill_daemon, kill_daemon, kill_daemon, kill_worker, restart_postfix] * ROUND_COUNT
    random.Random(placement).shuffle(faults)
    faults.insert(1, free_full_disk)
    faults.append(wait_for_write_timeout)
    settings = {"workers": 2, "recipients": THRESHOLDS}
    with (
        mount_small_disk(tmp_path / "state", 30 + MESSAGE_COUNT // 20) as disk,
        start_deployment(
            placement, tmp_path, main_cf=MAIN_CF, constants=CONSTANTS, **settings
        ) as mx,
        ThreadPoolExecutor(4) as pool,
        ExitStack() as database_lock,
    ):
        sender = RetryingSender(mx)
        try:
            for fault_index, fault in enumerate(faults):
                if fault is free_full_disk:
                    disk.fill()
                elif fault is wait_for_write_timeout:
                    database_lock.enter_context(lock_quarantine(mx.site.settings))
                # Each fault is injected while its own batch of messages is in progress.
                futures = [
                    pool.submit(sender.send, n)
                    for n in range(fault_index, MESSAGE_COUNT, len(faults))
                ]
                if fault not in (free_full_disk, wait_for_write_timeout):
                    futures[len(futures) // 4].result(120)
                fault(mx, disk)
                database_lock.close()
                for future in futures:
                    future.result(120)
        finally:
            sender.stop_event.set()
        wait_until(lambda: flush_and_check_empty(mx.postfix), timeout=120)
        wait_until(lambda: not any(mx.site.state_dir.glob("rollbacks/*")), "the rollbacks")

        copies = [(m, get_header_values(m, "Delivered-To")) for m in mx.pop_delivered()]
        for content, (recipient,) in copies:
            is_spam = GTUBE.encode() in content
            assert not (is_spam and recipient == DEFAULT)
            expected_flags = ["YES"] if is_spam and recipient == LENIENT else []
            assert get_header_values(content, "X-Spam-Flag") == expected_flags
        for quarantined in mx.list_quarantined():
            content = (mx.site.state_dir / "quarantine/new" / quarantined["id"]).read_bytes()
            copies.append((content.replace(b"\r\n", b"\n"), quarantined["recipients"]))
        assert "status=bounced" not in mx.postfix.read_log()

    copy_counts = Counter()
    for content, recipients in copies:
        number = int(re.search(rb"X-Number: (\d+)", content)[1])
        assert content.endswith(build_message(number)[0].replace(b"\r\n", b"\n"))
        copy_counts.update((number, recipient) for recipient in recipients)
    assert set(copy_counts) == {
        (n, recipient) for n in range(MESSAGE_COUNT) for recipient in build_message(n)[1]
    }
    # No process was killed after the stall began, so its batch has no duplicates.
    stalled_numbers = range(len(faults) - 1, MESSAGE_COUNT, len(faults))
    assert {count for (number, _), count in copy_counts.items() if number in stalled_numbers} == {1}
    assert max(sender.reply_codes) < 500
    duplicate_count = copy_counts.total() - len(copy_counts)
    print(f"{placement}: {len(faults)} faults, {sender.reply_codes}, {duplicate_count=}")
