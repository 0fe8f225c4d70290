import os
import signal
import smtplib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import RawSmtpClient
from tests.support.mail import get_header_values, make_gtube, make_ham
from tests.support.processes import mount_small_disk
from tests.support.site import Site

DAEMON_WITH_SHORT_HEARTBEAT_TIMEOUT = """
import sys
from pathlib import Path

from nbmilter.config.loader import load_settings
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.supervisor import run_daemon

run_daemon(ReloadableSettings(None, load_settings(Path(sys.argv[1]))), heartbeat_timeout=4)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_reload_applies_to_all_workers_and_rejects_invalid_file(site, receiver):
    def all_are_flagged():
        receiver.messages.clear()
        for _ in range(20):
            site.send(make_gtube())
        return len(receiver.messages) == 20

    site.configure(workers=3)
    site.start().reload(thresholds={"quarantine": None}, workers=1)
    wait_until(all_are_flagged)
    assert "changes to workers take effect only at a restart" in site.read_log()

    site.config.write_text("thresholds:\n  quarantin: 8\n")
    site.process.send_signal(signal.SIGHUP)
    wait_until(lambda: site.get_metric("nbmilter_reload_failed") == 1)
    wait_until(lambda: f"{site.config}:2: " in site.read_log())
    assert all_are_flagged()


def test_killed_children_are_replaced_and_counters_persist(site, receiver):
    site.configure(workers=2)
    site.start()
    for _ in range(20):
        site.send(make_ham())
    for pid in site.list_child_pids():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: site.read_log().count("is replaced") == 3)
    for _ in range(20):
        site.send(make_ham())
    assert site.get_metric("nbmilter_messages_total", action="delivered") == 40
    assert site.get_metric("nbmilter_message_seconds_count") == 40
    assert site.get_metric("nbmilter_errors_total", kind="worker") == 3
    assert site.http_get("/healthz")


def test_hung_worker_is_replaced_and_its_backlog_is_served(site, receiver, monkeypatch):
    command = [sys.executable, "-c", DAEMON_WITH_SHORT_HEARTBEAT_TIMEOUT, site.config]
    monkeypatch.setattr(site, "build_command", lambda *_: command)
    site.start().send(make_ham(1))
    hung_pid = site.list_child_pids()[-1]
    os.kill(hung_pid, signal.SIGSTOP)
    site.send(make_ham(2))  # Waits in the backlog, because there is no other worker.
    assert len(receiver.messages) == 2
    assert not is_running(hung_pid)
    assert site.read_log().count("worker 1 has hung") == 1
    assert site.get_metric("nbmilter_errors_total", kind="worker") >= 1


def test_sigterm_drains_open_transactions(site, receiver):
    site.start()
    with RawSmtpClient(site.port) as busy, RawSmtpClient(site.port) as idle:
        for command in ("MAIL FROM:<>", "RCPT TO:<a@b>", "DATA"):
            busy.send_command(command)
        busy.send(make_ham())
        site.process.terminate()
        assert idle.getreply()[0] == 421
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", site.port))
        busy.send(b".\r\n")
        assert busy.getreply()[0] == 250
    assert site.process.wait(30) == 0
    message_id = get_header_values(receiver.messages[0].content, "Message-ID")[0]
    assert "delivered" in site.run("trace", message_id).stdout


def test_children_exit_when_supervisor_is_killed(site, receiver):
    site.configure(workers=2)
    site.start().http_get("/healthz")
    children = site.list_child_pids()
    site.process.kill()
    wait_until(lambda: not any(map(is_running, children)))
    site.start().send(make_ham())


def test_second_daemon_reports_lock_or_port_conflict(site, tmp_path):
    site.configure(workers=2)
    site.start()
    assert "already serving" in site.run_subprocess("serve", check=False).stderr
    other = Site(tmp_path / "other", workers=2, proxy={"listen": site.port})
    assert (
        f"proxy.listen: can't listen on 127.0.0.1:{site.port}"
        in other.run_subprocess("serve", check=False).stderr
    )


def test_systemd_receives_ready_watchdog_and_stopping(site):
    states = site.start().notify_socket.states
    wait_until(lambda: "WATCHDOG=1" in states)
    site.stop()
    assert states[0] == "READY=1"
    assert set(states[1:-1]) == {"WATCHDOG=1"}
    assert states[-1] == "STOPPING=1"


def test_full_disk_defers_only_messages_that_need_storage(site, receiver):
    with mount_small_disk(site.state_dir, 10) as disk:
        site.start().send(make_gtube("Before"))
        disk.fill()
        site.send(make_ham())
        for content in (make_gtube("During"), make_ham() + b"large\r\n" * 100_000):
            with pytest.raises(smtplib.SMTPDataError, match="452"):
                site.send(content)
        disk.free()
        site.send(make_gtube("After"))
        assert [entry["subject"] for entry in site.list_quarantined()] == ["Before", "After"]
        assert len(list((site.state_dir / "quarantine").glob("*/*"))) == 2
        site.stop()


def test_corrupt_model_is_restored_at_startup(site, receiver):
    site.train(ham_count=40, spam_count=40)
    model = site.state_dir / "model"
    original = model.read_bytes()
    model.write_bytes(original[:100])
    assert "model" in site.run("score", "-", input=make_ham(), check=False).stderr
    site.start()
    assert model.read_bytes() == original


def test_http_server_is_imported_without_client_or_templates():
    script = (
        "import sys\n"
        "from nbmilter.daemon import supervisor\n"
        "supervisor._import_http_server()\n"
        "assert supervisor.run_services and sys.get_lazy_imports() == 'normal'\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "nbmilter.web.server" in modules
    assert {"aiohttp.connector", "jinja2", "imapclient"}.isdisjoint(modules)
