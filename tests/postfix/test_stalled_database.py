"""A database that neither answers nor fails defers spam, and nothing else."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import start_deployment
from tests.support.mail import make_gtube, make_ham
from tests.support.postgresql import PostgreSQL
from tests.support.stalls import block_commits, lock_quarantine, suspend_postgresql

SENDER_COUNT = 20  # Five times the worker's threads for quarantine writes.
MAIN_CF = "smtpd_client_connection_count_limit = 0\n"
WRITE_TIMEOUT = "nbmilter.filtering.quarantine_writer.WRITE_TIMEOUT_SECONDS"
EXIT_TIMEOUT = "nbmilter.daemon.child._EXIT_TIMEOUT_SECONDS"
SHORT_TIMEOUTS = {WRITE_TIMEOUT: 2, "nbmilter.storage.monitor.TIMEOUT_SECONDS": 1}


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as server:
        yield server


def get_health(site):
    try:
        return 200, site.http_get("/healthz")
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def get_subjects(site):
    return sorted(message["subject"] for message in site.list_quarantined())


def has_pending_rollbacks(site):
    return any(site.state_dir.glob("rollbacks/*"))


@pytest.mark.parametrize(
    ("stall", "placement"),
    [("sigstop", "before-queue"), ("row lock", "milter"), ("sqlite lock", "front")],
)
def test_stall_defers_spam_and_stores_none_of_it(stall, placement, server, tmp_path):
    # One case keeps the default timeouts, to test those too.
    constants = {} if stall == "sqlite lock" else SHORT_TIMEOUTS
    url = None if stall == "sqlite lock" else server.create_database()
    with (
        start_deployment(
            placement, tmp_path, main_cf=MAIN_CF, store=url, constants=constants
        ) as mx,
        ThreadPoolExecutor(SENDER_COUNT) as pool,
    ):
        site = mx.site
        assert mx.send(make_gtube("Before")) == 250
        assert get_health(site) == (200, "ok\n")
        with suspend_postgresql(server) if stall == "sigstop" else lock_quarantine(site.settings):
            replies = [pool.submit(mx.send, make_gtube("During")) for _ in range(SENDER_COUNT)]
            assert mx.send(make_ham()) == 250
            wait_until(lambda: get_health(site) == (503, "the store is not available\n"))
            assert site.get_metric("nbmilter_store_up") == 0
            assert [reply.result(15) for reply in replies] == [452] * SENDER_COUNT
            # Queued writes share one timeout, which the rollback may exceed.
            max_seconds = constants.get(WRITE_TIMEOUT, 7) + 3
            assert site.get_metric("nbmilter_message_seconds_sum") < max_seconds * SENDER_COUNT
            assert len(mx.pop_delivered()) == 1
        wait_until(lambda: get_health(site)[0] == 200 and not has_pending_rollbacks(site))
        assert mx.send(make_gtube("Retry")) == 250
        site.stop()  # Waits for the cancelled writes.
        assert get_subjects(site) == ["Before", "Retry"]
        assert len([*site.state_dir.glob("quarantine/*/*")]) == (0 if url else 2)


def test_commit_that_completes_after_a_restart_is_rolled_back(server, tmp_path):
    url = server.create_database()
    with start_deployment(
        "before-queue", tmp_path, store=url, constants=SHORT_TIMEOUTS | {EXIT_TIMEOUT: 1}
    ) as mx:
        with block_commits(url) as is_commit_blocked:
            assert mx.send(make_gtube("Deferred")) == 452
            mx.site.stop()  # Raises if the blocked thread keeps the daemon running.
            assert is_commit_blocked()
            mx.site.start()
        wait_until(lambda: not has_pending_rollbacks(mx.site))
        assert mx.send(make_gtube("Retry")) == 250
        assert get_subjects(mx.site) == ["Retry"]
