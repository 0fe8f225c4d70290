"""Doctor's test message proves the path, and reaches no mailbox even where the path is broken."""

import json
import os
import re
from contextlib import contextmanager

import pytest

from nbmilter.diagnostics import probe_message
from nbmilter.diagnostics.probe_message import send_probe_message
from nbmilter.postfix.listeners import read_listeners
from tests.support.certificates import write_certificate
from tests.support.deployment import PLACEMENTS, start_deployment

# With this, any message that Postfix queues lands in the Maildir, whatever its recipient.
DELIVER_EVERYTHING = "always_bcc = archive@example.test\n"
REFUSE_PROBE_DOMAIN = (
    "smtpd_recipient_restrictions = check_recipient_access inline:{nbmilter.invalid=REJECT}\n"
)


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    @contextmanager
    def deploy(placement, main_cf="", **options):
        with start_deployment(
            placement, tmp_path, main_cf=DELIVER_EVERYTHING + main_cf, **options
        ) as mx:
            monkeypatch.setenv("MAIL_CONFIG", str(mx.postfix.config_dir))
            yield mx
            assert list(mx.site.state_dir.glob("probe-*")) == []

    return deploy


def run_doctor(mx, *arguments):
    """Return the exit code, and the level and text of the first finding about the path."""
    result = mx.site.run("doctor", "--json", *arguments, check=False)
    rows = [row for row in map(json.loads, result.stdout.splitlines()) if row["topic"] == "path"]
    return result.returncode, rows[0]["level"], rows[0]["text"]


def edit_master_cf_without_reload(mx, pattern, replacement):
    main_cf, master_cf = (mx.postfix.config_dir / name for name in ("main.cf", "master.cf"))
    master_cf.write_text(re.sub(pattern, replacement, master_cf.read_text(), count=1))
    os.utime(master_cf, (main_cf.stat().st_mtime,) * 2)  # postconf waits for a new file.


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_probe_is_scored_and_leaves_no_trace(placement, deploy):
    # The deny entry would quarantine the probe if it were handled as ordinary mail.
    with deploy(placement, deny=["mx.example.test"]) as mx:
        exit_code, level, text = run_doctor(mx)
        assert (exit_code, level) == (0, "ok")
        assert f"reached nbmilter ({placement}, DENIED)" in text
        assert mx.pop_delivered() == []
        assert mx.list_quarantined() == []
        mx.site.stop()  # Flushes the journal.
        assert "action=" not in mx.site.read_log()


@pytest.mark.parametrize(
    "main_cf",
    [
        "milter_protocol = 2\nmilter_default_action = accept\n",
        "smtpd_milter_maps = static:DISABLE\n",
    ],
)
def test_milter_that_filters_nothing_is_a_problem(main_cf, deploy, monkeypatch):
    monkeypatch.setattr(probe_message, "_REPORT_TIMEOUT_SECONDS", {"milter": 0.5})
    with deploy("milter", main_cf) as mx:
        exit_code, level, text = run_doctor(mx)
        assert (exit_code, level) == (1, "problem")
        assert "without calling the milter" in text
        assert mx.pop_delivered() == []


def test_milter_that_defers_all_mail_is_a_problem(deploy):
    with deploy("milter", "milter_protocol = 2\n") as mx:
        assert run_doctor(mx)[:2] == (1, "problem")


def test_proxy_in_a_master_cf_that_was_not_reloaded_is_a_problem(deploy):
    def remove_hook(generated):
        return re.sub(r"  -o smtpd_proxy_filter=\S+\n", "", generated)

    with deploy("before-queue", edit=remove_hook) as mx:
        service = f"127.0.0.1:{mx.port}"
        exit_code, _, text = run_doctor(mx, f"--smtp-service={service}")
        assert (exit_code, text) == (1, f"the listener {service} does not pass mail to nbmilter")
        hook = f"  -o smtpd_proxy_filter=127.0.0.1:{mx.site.port}\n"
        edit_master_cf_without_reload(mx, f"{service} inet .*\n", rf"\g<0>{hook}")
        exit_code, _, text = run_doctor(mx)
        assert exit_code == 1
        assert "without calling the proxy" in text
        assert mx.pop_delivered() == []


def test_probe_that_waits_for_a_broken_content_filter_is_deleted(deploy):
    with deploy("after-queue", "defer_transports = nbmilter\n") as mx:
        (listener,) = (each for each in read_listeners() if each.address.port == mx.port)
        result = send_probe_message(mx.site.settings, "after-queue", listener, 1)
        assert result.status == "bypassed"
        assert mx.pop_delivered() == []


@pytest.mark.parametrize(
    ("placement", "main_cf", "expected_level"),
    [
        ("milter", "", "ok"),
        ("after-queue", "mydestination = $myhostname\n", "ok"),
        ("after-queue", "", "warning"),
    ],
)
def test_refused_probe_domain_falls_back_to_a_safe_recipient(
    placement, main_cf, expected_level, deploy
):
    with deploy(placement, REFUSE_PROBE_DOMAIN + main_cf) as mx:
        assert run_doctor(mx)[:2] == (0, expected_level)
        assert mx.pop_delivered() == []


def test_probe_passes_a_listener_that_requires_tls_and_the_proxy_protocol(deploy, tmp_path):
    write_certificate(certificate := tmp_path / "server.pem", 30)
    main_cf = f"""\
smtpd_tls_security_level = encrypt
smtpd_tls_cert_file = {certificate}
smtpd_upstream_proxy_protocol = haproxy
"""
    with deploy("before-queue", main_cf) as mx:
        assert run_doctor(mx)[:2] == (0, "ok")


def test_probe_passes_postscreen(deploy):
    def add_postscreen(generated):
        services = r"\1 inet n - n - 1 postscreen\nsmtpd pass - - n - - smtpd\n"
        return re.sub(r"(?m)^(\S+) inet .*\n", services, generated, count=1)

    with deploy("before-queue", "postscreen_cache_map =\n", edit=add_postscreen) as mx:
        assert run_doctor(mx)[:2] == (0, "ok")
        assert "postscreen" in mx.postfix.read_log()


def test_message_with_an_unknown_token_is_ordinary_mail(deploy):
    with deploy("before-queue") as mx:
        content = b"Message-ID: <nbmilter-probe-%b@client.test>\r\n\r\nHello\r\n" % (b"0" * 32)
        assert mx.send(content, sender="<>") == 250
        assert [b"X-Spam-Status" in message for message in mx.pop_delivered()] == [True, True]
