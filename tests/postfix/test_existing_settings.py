"""The generated lines must work on a Postfix that has settings of its own in main.cf."""

import pytest

from tests.support.basics import find_free_port, wait_until
from tests.support.deployment import start_deployment
from tests.support.mail import RECIPIENT, get_header_values, make_ham
from tests.support.postfix import format_smtpd_service

STRIP_ALL = "regexp:{{/./ IGNORE}}"


def test_after_queue_hop_ignores_settings_for_external_hosts(tmp_path):
    main_cf = f"""\
smtpd_discard_ehlo_keywords = silent-discard, dsn
smtpd_discard_ehlo_keyword_address_maps = static:dsn
smtpd_client_event_limit_exceptions = 127.0.0.2
smtpd_client_message_rate_limit = 1
smtp_discard_ehlo_keywords = smtputf8
smtp_header_checks = {STRIP_ALL}
smtp_mime_header_checks = {STRIP_ALL}
smtp_body_checks = {STRIP_ALL}
smtp_tls_policy_maps = static:encrypt
smtp_bind_address = 127.0.0.9
smtp_fallback_relay = [127.0.0.1]:{find_free_port()}
"""
    proxy = {"trusted_clients": ["127.0.0.1"]}
    with start_deployment("after-queue", tmp_path, main_cf=main_cf, proxy=proxy) as mx:
        assert mx.send(make_ham()) == 250
        assert mx.send(make_ham(), sender="<zoë@client.test> SMTPUTF8") == 250
        for message in mx.postfix.wait_for_mail(2, timeout=10):
            assert message.endswith(make_ham().replace(b"\r\n", b"\n"))
        mx.site.stop()
        assert mx.send(make_ham()) == 250
        wait_until(lambda: "status=deferred" in mx.postfix.read_log(), "a delivery attempt")
        assert f"deferred (connect to 127.0.0.1[127.0.0.1]:{mx.site.port}:" in mx.postfix.read_log()


def test_content_filter_after_the_proxy_causes_no_duplicates(tmp_path):
    """The usual Amavis setup, which expands aliases only on its own reinjection listener."""
    port = find_free_port()
    reinjection_service = format_smtpd_service(
        port, content_filter="", receive_override_options="no_milters"
    )
    main_cf = f"""\
content_filter = smtp:[127.0.0.1]:{port}
receive_override_options = no_address_mappings
virtual_alias_maps = inline:{{{{{RECIPIENT} = {RECIPIENT}, copy@example.test}}}}
non_smtpd_milters = inet:127.0.0.1:{find_free_port()}
"""
    with start_deployment(
        "before-queue",
        tmp_path,
        main_cf=main_cf,
        edit=lambda generated: generated + reinjection_service,
    ) as mx:
        assert mx.send(make_ham()) == 250
        mailboxes = [
            get_header_values(message, "Delivered-To")[0] for message in mx.pop_delivered()
        ]
        assert sorted(mailboxes) == ["copy@example.test", RECIPIENT]


@pytest.mark.parametrize("placement", ["before-queue", "after-queue"])
def test_wrong_nbmilter_address_defers_mail(placement, tmp_path):
    def use_wrong_source_address(generated):
        return generated.replace("127.0.0.0/8", "127.0.0.9")

    with start_deployment(placement, tmp_path, edit=use_wrong_source_address) as mx:
        code = mx.send(make_ham())
        if placement == "after-queue":
            wait_until(lambda: "status=" in mx.postfix.read_log(), "a delivery attempt")
            assert "status=deferred" in mx.postfix.read_log()
        else:
            assert code == 450
        assert "does not offer XFORWARD" in mx.site.run("doctor", check=False).stdout


def test_after_queue_hop_does_not_exceed_hopcount_limit(tmp_path):
    with start_deployment("after-queue", tmp_path, main_cf="hopcount_limit = 5\n") as mx:
        hop = b"Received: from a.test by b.test; Fri, 2 Jan 2026 10:00:00 +0000\r\n"
        codes = [mx.send(hop * count + make_ham()) for count in range(1, 7)]
        assert set(codes) == {250, 554}
        assert len(mx.pop_delivered()) == codes.count(250)
