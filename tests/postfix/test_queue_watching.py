"""Tests `Postfix.has_queued_mail`, on which every assertion of non-delivery depends."""

import os

from tests.support.basics import find_free_port, wait_until
from tests.support.deployment import RawSmtpClient
from tests.support.mail import make_ham
from tests.support.postfix import Postfix, format_smtpd_service


def test_has_queued_mail_detects_a_message_that_changes_queues(monkeypatch):
    port = find_free_port()
    with Postfix(
        "smtpd_client_restrictions = static:HOLD\n", format_smtpd_service(port)
    ) as postfix:
        assert not postfix.has_queued_mail()
        with RawSmtpClient(port) as client:
            assert client.submit(make_ham()) == 250
        (file,) = wait_until(lambda: list(postfix.root.glob("queue/hold/*")))
        walk = os.walk

        def move_message_then_walk(queue):
            if queue == file.parent and file.exists():
                file.rename(postfix.root / "queue/deferred" / file.name)
            return walk(queue)

        monkeypatch.setattr(os, "walk", move_message_then_walk)
        assert postfix.has_queued_mail()
        assert not file.exists()
