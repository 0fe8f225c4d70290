"""The reinjection routes: access control, and the messages that they must accept."""

import asyncio
import grp
import json
import os
import pathlib
import pwd
import re
import socket
import sqlite3
from contextlib import closing, contextmanager

import pytest

from nbmilter.delivery.reinjection import create_reinjection_route, send_unfiltered
from nbmilter.delivery.routes import RELEASE_SOURCE
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from tests.support.basics import find_free_port, wait_until
from tests.support.deployment import UNTRUSTED_CLIENT_IP, RawSmtpClient, start_deployment
from tests.support.mail import RECIPIENT, SENDER, get_header_values, make_gtube, make_ham
from tests.support.postfix import Postfix, format_smtpd_service

SIZE_LIMIT = 100_000
OLD_XCLIENT_LINE = f"smtpd_authorized_xclient_hosts = {RELEASE_SOURCE}\n"


def enable_chroot(generated):
    """As on Debian."""
    return re.sub(r"(?m)^(\S+ (?:inet|unix) \S -) n ", r"\1 y ", generated)


def remove_master_cf(generated):
    return generated.partition("# master.cf")[0]


def run_doctor(mx, monkeypatch):
    """Return the findings that are not ok, by topic."""
    monkeypatch.setenv("MAIL_CONFIG", str(mx.postfix.config_dir))
    lines = mx.site.run("doctor", "--json", check=False).stdout.splitlines()
    return {row["topic"]: row for row in map(json.loads, lines) if row["level"] != "ok"}


def release_only_message(mx):
    (quarantined,) = mx.list_quarantined()
    mx.site.run("quarantine", "release", quarantined["id"])
    (message,) = mx.pop_delivered()
    return message


def pad_to_size(content, size):
    content += (b"x" * 78 + b"\r\n") * ((size - len(content) - 2) // 80)
    return content + b"y" * (size - len(content) - 2) + b"\r\n"


def make_envelope(sender=f"<{SENDER}>", recipient=f"<{RECIPIENT}>"):
    client = Client(UNTRUSTED_CLIENT_IP, helo="client.test")
    return Envelope(EnvelopeAddress.parse(sender), [EnvelopeAddress.parse(recipient)], client)


@pytest.fixture(scope="module")
def mx(tmp_path_factory):
    main_cf = f"message_size_limit = {SIZE_LIMIT}\nmilter_default_action = accept\n"
    directory = tmp_path_factory.mktemp("reinjection")
    with start_deployment("milter", directory, main_cf=main_cf, edit=enable_chroot) as deployment:
        yield deployment


def submit_as_authenticated(mx, content):
    with RawSmtpClient(mx.site.upstream_port, RELEASE_SOURCE) as client:
        assert client.send_command("XCLIENT ADDR=192.0.2.7 LOGIN=ceo") == 220
        client.ehlo("client.test")
        return client.submit(content)


def test_local_user_cannot_pass_as_authenticated(mx):
    with mx.connect(RELEASE_SOURCE) as client:
        assert client.send_command("XCLIENT LOGIN=ceo") == 550
    assert submit_as_authenticated(mx, make_gtube()) == 550
    assert (
        submit_as_authenticated(mx, b"X-Nbmilter-Pass: " + b"f" * 76 + b"\r\n" + make_ham()) == 550
    )
    assert (mx.pop_delivered(), mx.list_quarantined()) == ([], [])


def test_reinjection_listener_defers_mail_while_nbmilter_is_down(mx):
    mx.site.stop()
    try:
        assert submit_as_authenticated(mx, make_gtube()) in (421, 451)
    finally:
        mx.site.start()
    assert mx.pop_delivered() == []


def test_milter_accepts_and_releases_mail_at_the_postfix_size_limit(mx):
    port = find_free_port()
    with Postfix(f"message_size_limit = {SIZE_LIMIT}\n", format_smtpd_service(port)):
        for size in range(SIZE_LIMIT, SIZE_LIMIT - 2000, -100):
            with RawSmtpClient(port) as client:
                if client.submit(pad_to_size(make_ham(), size)) == 250:
                    break
    for message_size in (size, SIZE_LIMIT):
        assert mx.send(pad_to_size(make_ham(), message_size)) == 250
        assert len(mx.pop_delivered()) == 1
        content = pad_to_size(make_gtube(), message_size)
        assert mx.send(content) == 250
        assert release_only_message(mx).endswith(content.replace(b"\r\n", b"\n"))
    assert mx.send(pad_to_size(make_ham(), SIZE_LIMIT + 1)) == 552


def test_tokens_work_while_the_database_is_locked(mx):
    settings = mx.site.settings
    store, route = open_store(settings), create_reinjection_route(settings, "milter")
    envelope = make_envelope(recipient=r'<"a \"b\\"@example.test>')
    with closing(sqlite3.connect(mx.site.state_dir / "store.sqlite")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert mx.send(b"X-Nbmilter-Pass: abc123\r\n" + make_ham()) == 250
        asyncio.run(
            send_unfiltered(route, store, envelope, make_gtube(), [("X-Copy", "2")], strip=True)
        )
        messages = mx.pop_delivered()
    store.close()
    assert sorted(get_header_values(message, "X-Copy") for message in messages) == [[], ["2"]]
    assert not any(b"X-Nbmilter-Pass" in message for message in messages)


@pytest.mark.parametrize("placement", ["milter", "before-queue", "front"])
def test_requiretls_mail_is_released_with_its_request_in_one_header(placement, tmp_path):
    header = b"Require-TLS-ESMTP: yes\r\n"
    envelope = make_envelope(sender=f"<{SENDER}> REQUIRETLS BODY=8BITMIME")
    details = {"listener": "milter", "score": 10, "reason": "", "max_bytes": 10**9}
    with (
        start_deployment(placement, tmp_path) as mx,
        closing(open_store(mx.site.settings)) as store,
    ):
        for content in (header + make_gtube(), make_gtube() + header):
            store.quarantine.add_message(content, parse_message(content), envelope, **details)
            assert get_header_values(release_only_message(mx), "Require-TLS-ESMTP") == ["yes"]


def test_after_queue_transport_does_not_enforce_requiretls(tmp_path):
    with start_deployment("after-queue", tmp_path) as mx:
        policy = mx.postfix.run("postconf", "-xPh", "nbmilter/unix/smtp_requiretls_policy")
        assert policy == "opportunistic\n"
        assert "unused parameter" not in mx.postfix.run("postconf", "-n", include_stderr=True)
        assert mx.send(make_ham()) == 250
        assert len(mx.pop_delivered()) == 1


def test_old_milter_configuration_releases_mail_and_is_reported(tmp_path, monkeypatch):
    main_cf = f"mynetworks = 127.0.0.0/8\n{OLD_XCLIENT_LINE}"
    with start_deployment("milter", tmp_path, main_cf=main_cf, edit=remove_master_cf) as mx:
        assert mx.send(make_gtube()) == 250
        assert get_header_values(release_only_message(mx), "Received")[0].endswith(
            f"[{UNTRUSTED_CLIENT_IP}])"
        )
        findings = run_doctor(mx, monkeypatch)
        assert findings["xclient"]["level"] == "problem"
        assert f"Remove {RELEASE_SOURCE} from smtpd_authorized" in findings["xclient"]["fix"]
        assert "postfix-config" in findings["reinjection"]["fix"]
        assert "no room" in findings["header room"]["text"]


@pytest.mark.parametrize(
    "option", ["milter_macro_daemon_name=mx", "receive_override_options=no_milters"]
)
def test_doctor_reports_a_listener_without_the_token_check(option, tmp_path, monkeypatch):
    with start_deployment(
        "milter", tmp_path, edit=lambda generated: f"{generated}  -o {option}\n"
    ) as mx:
        assert "does not come from nbmilter" in run_doctor(mx, monkeypatch)["reinjection"]["text"]


def test_milters_after_nbmilter_stay_on_the_reinjection_listener(tmp_path, monkeypatch):
    later_milter = f"{{ inet:127.0.0.1:{find_free_port()}, default_action=accept }}"

    def append_milter(generated):
        return re.sub("(smtpd_milters = .*)", rf"\1, {later_milter}", generated)

    with start_deployment("milter", tmp_path, edit=append_milter) as mx:
        assert "does not see released mail" in run_doctor(mx, monkeypatch)["reinjection"]["text"]
        expected = f"  -o {{ smtpd_milters = inet:127.0.0.1:{mx.site.port},{later_milter} }}\n"
        assert expected in mx.site.run("postfix-config").stdout


@contextmanager
def switch_user(name, group_ids):
    user, original_group_ids = pwd.getpwnam(name), os.getgroups()
    os.setgroups(group_ids)
    os.setegid(user.pw_gid)
    os.seteuid(user.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(original_group_ids)


@pytest.mark.parametrize("pass_client_by", ["proxy-protocol", "xclient"])
def test_front_listener_is_reachable_only_by_the_postdrop_group(pass_client_by, tmp_path):
    proxy = {"pass_client_by": pass_client_by}
    with start_deployment("front", tmp_path, proxy=proxy, edit=enable_chroot) as mx:
        assert mx.send(make_ham()) == 250
        assert len(mx.pop_delivered()) == 1
        wait_until(lambda: f"client=unknown[{UNTRUSTED_CLIENT_IP}]" in mx.postfix.read_log())
        with pytest.raises(ConnectionRefusedError):
            RawSmtpClient(mx.site.upstream_port)
        path = mx.site.settings.proxy.upstream_socket
        with socket.socket(socket.AF_UNIX) as connection:
            with switch_user("nobody", []), pytest.raises(PermissionError):
                connection.connect(str(path))
            with switch_user("nobody", [grp.getgrnam("postdrop").gr_gid]):
                connection.connect(str(path))


def test_old_front_configuration_delivers_mail_and_is_reported(tmp_path, monkeypatch):
    port = find_free_port()

    def use_tcp_listener(generated):
        return generated.replace("nbmilter-smtpd unix", f"127.0.0.1:{port} inet")

    with start_deployment("front", tmp_path, proxy={"upstream": port}, edit=use_tcp_listener) as mx:
        assert mx.send(make_ham()) == 250
        assert len(mx.pop_delivered()) == 1
        fix = run_doctor(mx, monkeypatch)["reinjection"]["fix"]
        assert f"Remove the `127.0.0.1:{port} inet` line" in fix


def test_front_uses_a_unix_socket_by_default(site):
    site.config.write_text("proxy: {placement: front}")
    services = re.findall(r"(?m)^(\S+ \w+) .* smtpd$", site.run("postfix-config").stdout)
    assert services == ["nbmilter-smtpd unix"]


def test_idle_connections_leave_postfix_processes_for_other_workers(tmp_path):
    """Eight workers keep at most 32 connections, also under a listener with a process limit."""

    def limit_processes(generated):
        return generated.replace("- 0 smtpd", "- 100 smtpd")

    constants = {"nbmilter.delivery.routes._POOL_SECONDS": 600}  # So that none expires.
    with start_deployment(
        "before-queue", tmp_path, workers=8, edit=limit_processes, constants=constants
    ) as mx:
        clients = [RawSmtpClient(mx.site.port, "127.0.0.1") for _ in range(60)]
        for client in clients:
            assert client.send_command(f"MAIL FROM:<{SENDER}>") == 250
            assert client.send_command(f"RCPT TO:<{RECIPIENT}>") == 250
        assert count_connections(mx.site.upstream_port) == 60
        for client in clients:
            with client:
                assert client.send_data(make_ham()) == 250
        # A worker may close its connection just after it has replied.
        wait_until(lambda: count_connections(mx.site.upstream_port) <= 32)
        assert len(mx.pop_delivered()) == 60


def count_connections(port):
    """Count the established TCP connections to `port` on 127.0.0.1."""
    rows = map(str.split, pathlib.Path("/proc/net/tcp").read_text().splitlines())
    return len({row[1] for row in rows if row[2:4] == [f"0100007F:{port:04X}", "01"]})


def test_reinjection_is_not_bound_by_the_default_process_limit(tmp_path):
    with start_deployment("before-queue", tmp_path, main_cf="default_process_limit = 2\n") as mx:
        clients = [RawSmtpClient(mx.site.port, "127.0.0.1") for _ in range(4)]
        assert [client.send_command(f"MAIL FROM:<{SENDER}>") for client in clients] == [250] * 4
        for client in clients:
            client.close()
