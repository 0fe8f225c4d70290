"""A reload does not delay mail, however long the settings take to read."""

import json
import os
import signal
import smtplib

from tests.support.basics import wait_until
from tests.support.mail import make_ham


def test_slow_reload_does_not_block_delivery(site, receiver):
    site.start().send(make_ham())
    # As a FIFO, the file keeps the reload in progress until the test has written all of it.
    site.config.unlink()
    os.mkfifo(site.config)
    os.kill(site.list_child_pids()[-1], signal.SIGHUP)
    deny = [f"sender{number}@denied.example" for number in range(20_000)]

    def is_delivered(sender):
        receiver.messages.clear()
        with smtplib.SMTP("127.0.0.1", site.port, "client.test", timeout=15) as client:
            client.sendmail(sender, ["inbox@example.test"], make_ham())
        return bool(receiver.messages)

    with site.config.open("w") as file:  # Returns once the worker has opened it.
        assert is_delivered(deny[-1])
        json.dump(site.values | {"deny": deny}, file)
    wait_until(lambda: not is_delivered(deny[-1]), "the new deny list", timeout=60)
