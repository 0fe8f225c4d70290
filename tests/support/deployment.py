"""nbmilter and a real Postfix, configured with the output of `nbmilter postfix-config`."""

import smtplib
import socket
from contextlib import contextmanager

from tests.support.basics import find_free_port, wait_until
from tests.support.forked_site import ForkedSite
from tests.support.mail import RECIPIENT, SENDER
from tests.support.postfix import Postfix, format_smtpd_service, split_config

PLACEMENTS = ("before-queue", "after-queue", "front", "milter")
UNTRUSTED_CLIENT_IP = "127.0.0.2"


class RawSmtpClient(smtplib.SMTP):
    """Sends content unmodified, by default from an address outside mynetworks."""

    def __init__(self, port, source=UNTRUSTED_CLIENT_IP):
        super().__init__("127.0.0.1", port, "client.test", 120, (source, 0))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.command_encoding = "utf-8"
        self.ehlo()

    def send_command(self, command):
        return self.docmd(command)[0]

    def submit(self, content, recipients=(f"<{RECIPIENT}>",), sender=f"<{SENDER}>"):
        """Return the reply code of the first rejected command, or else of the end of data."""
        for command in (f"MAIL FROM:{sender}", *(f"RCPT TO:{path}" for path in recipients)):
            if (code := self.send_command(command)) != 250:
                return code
        return self.send_data(content)

    def send_data(self, content):
        if (code := self.send_command("DATA")) != 354:
            return code
        self.send((b"\r\n" + content).replace(b"\r\n.", b"\r\n..")[2:] + b".\r\n")
        return self.getreply()[0]

    def __exit__(self, *_):
        self.close()


class Deployment:
    def __init__(self, placement, site, postfix, port):
        self.placement = placement
        self.site = site
        self.postfix = postfix
        self.port = port  # The port that receives external mail.

    def connect(self, source=UNTRUSTED_CLIENT_IP):
        return RawSmtpClient(self.port, source)

    def send(self, *arguments, **options):
        with self.connect() as client:
            return client.submit(*arguments, **options)

    def wait_until_queue_empty(self):
        wait_until(lambda: not self.postfix.has_queued_mail(), "an empty queue", timeout=120)

    def pop_delivered(self):
        """Return the messages delivered to the Maildir since the last call."""
        self.wait_until_queue_empty()
        messages = self.postfix.read_messages()
        self.postfix.empty_maildir()
        return messages

    def list_quarantined(self):
        self.wait_until_queue_empty()
        return self.site.list_quarantined()


@contextmanager
def start_deployment(
    placement,
    directory,
    *,
    main_cf="",
    trained=False,
    edit=str,
    constants=frozendict(),
    config_options=(),
    **settings,
):
    """`edit` transforms the generated configuration, for tests of a misconfigured Postfix.

    `constants` overrides module constants in the daemon: see ForkedSite.
    """
    site = ForkedSite(directory, constants)
    port = site.port if placement == "front" else find_free_port()
    postfix = Postfix()
    if placement == "milter":
        milter = {"listen": site.port, "upstream": port, "reinjection": site.upstream_port}
        site.configure(proxy=None, milter=milter)
    elif placement == "front":
        socket_path = postfix.root / "queue/public/nbmilter-smtpd"
        site.configure(proxy={"placement": placement, "upstream_socket": str(socket_path)})
    else:
        site.configure(proxy={"placement": placement})
    site.configure(**settings)
    if trained:
        site.train()
    size_limits = [
        line.split()[-1] for line in main_cf.splitlines() if "message_size_limit" in line
    ]
    config_text = site.run(
        "postfix-config",
        f"--smtp-service=127.0.0.1:{port}",
        f"--message-size-limit={size_limits[0] if size_limits else 10_240_000}",
        *config_options,
    ).stdout
    generated_main_cf, master_cf = split_config(edit(config_text))
    if placement == "milter":
        master_cf += format_smtpd_service(port)  # Postfix's default SMTP service.
    postfix.configure(generated_main_cf + main_cf, master_cf)
    with postfix:
        try:
            site.start()
            yield Deployment(placement, site, postfix, port)
        finally:
            site.stop()
    assert "Traceback" not in site.read_log(), site.read_log()
