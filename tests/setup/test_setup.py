"""`nbmilter setup` on Debian's stock Postfix and Dovecot."""

import sys

import pytest

from tests.support.basics import wait_until
from tests.support.host import start_host

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

MESSAGE = "From: sender@client.test\nSubject: {}\n\nHello\n"
# Keeps the unit's state in files, and runs its ExecStart as its user.
SYSTEMCTL = r"""
echo "$@" >> /run/systemctl.log
unit=/etc/systemd/system/nbmilter.service
case $1 in
is-active) test -e /run/unit.pid ;;
is-enabled) test -e /etc/systemd/system/multi-user.target.wants/nbmilter.service ;;
enable | disable) /usr/bin/systemctl --root=/ "$@" ;;
start)
    setpriv --reuid=nbmilter --regid=nbmilter --init-groups $(sed -n 's/^ExecStart=//p' $unit) \
        > /run/unit.log 2>&1 &
    echo $! > /run/unit.pid ;;
stop)
    test -e /run/unit.pid || exit 0
    kill $(cat /run/unit.pid)
    flock /var/lib/nbmilter/daemon.lock rm /run/unit.pid ;;
esac
"""


@pytest.fixture
def host():
    with start_host() as host:
        yield host


def deliver_message(host, subject):
    """Return the delivered message's headers up to its subject."""
    host.run_shell("rm -f /home/recipient/Maildir/new/*")
    host.send_message(MESSAGE.format(subject))
    wait_until(lambda: subject in host.read_mailbox(), "the delivery")
    return host.read_mailbox()


def test_stock_host_is_set_up_refreshed_and_restored(host):
    original = host.snapshot_configuration()
    assert "smtpd_proxy_filter=127.0.0.1:10025" in host.run_nbmilter("setup", "--dry-run").stdout
    assert "--yes" in host.run_nbmilter("setup", check=False).stderr
    assert host.snapshot_configuration() == original

    output = host.run_nbmilter("setup", "--yes").stdout
    assert "reached nbmilter (before-queue" in output and "systemd is not running" in output
    assert "X-Spam-Score" in deliver_message(host, "filtered")
    assert "/etc/dovecot/nbmilter" in host.run_shell("doveconf -n")
    assert host.run_shell("ls /etc/dovecot/nbmilter").count(".svbin") == 3
    assert host.run_shell("stat -c %U:%a /var/lib/nbmilter-reports") == "nbmilter:3733\n"

    installed, pid = host.snapshot_configuration(), host.run_shell("cat /run/nbmilter.pid")
    assert "Nothing to change" in host.run_nbmilter("setup", "--yes").stdout
    assert host.run_shell("cat /run/nbmilter.pid") == pid
    host.run_shell("rm /etc/dovecot/nbmilter/nbmilter-report")
    host.run_nbmilter("setup", "--yes")
    assert {
        line for line in installed ^ host.snapshot_configuration() if ".svbin" not in line
    } == set()

    # Dovecot has port 143, so the daemon can't start with these settings.
    host.run_shell("printf 'milter:\\n  listen: 143\\n' > /etc/nbmilter/nbmilter.yaml")
    assert "were rolled back" in host.run_nbmilter("setup", "--yes", check=False).stderr
    assert "X-Spam-Score" in deliver_message(host, "still filtered")
    host.run_shell("cd /etc/nbmilter; grep 143 nbmilter.yaml.rejected; rm nbmilter.yaml.rejected")

    host.run_nbmilter("setup", "--undo", "--yes")
    assert host.snapshot_configuration() == original
    assert host.run_shell("stat -c %U /var/lib/nbmilter/store.sqlite") == "root\n"
    assert "X-Spam-Score" not in deliver_message(host, "unfiltered")


def test_other_milter_and_access_table_keep_working_under_systemd(host):
    host.install_program("systemctl", SYSTEMCTL)
    host.run_shell("""
        mkdir -p /run/systemd/system /etc/systemd/system/multi-user.target.wants
        echo 'held@client.test HOLD' > /etc/postfix/access
        postmap /etc/postfix/access
        postconf -M 'submission/inet=submission inet n - y - - smtpd'
        postconf smtpd_milters=inet:localhost:8891 'non_smtpd_milters=$smtpd_milters' \
            milter_default_action=accept 'smtpd_sender_restrictions=hash:$config_directory/access'
    """)
    original = host.snapshot_configuration()

    output = host.run_nbmilter("setup", "--yes").stdout
    assert "milter on 127.0.0.1:8892" in output and "hash:/etc/postfix/access in" in output
    assert host.run_shell("postconf -h smtpd_milters").startswith("inet:localhost:8891, {")
    assert "enable nbmilter" in host.run_shell("cat /run/systemctl.log")
    assert sys.prefix in host.run_shell("grep ^ExecStart= /etc/systemd/system/nbmilter.service")
    assert "X-Spam-Score" in deliver_message(host, "filtered")
    host.send_message(MESSAGE.format("held"), "held@client.test")
    assert '"queue_name": "hold"' in host.run_shell("postqueue -j")
    assert "problem" not in host.run_nbmilter("doctor", check=False).stdout
    assert "Nothing to change" in host.run_nbmilter("setup", "--yes").stdout

    host.run_nbmilter("setup", "--undo", "--yes")
    assert host.snapshot_configuration() == original


def test_failed_test_message_is_rolled_back(host):
    # Postfix then calls no milter, so the failure comes after every change.
    host.run_shell("postconf -P smtp/inet/receive_override_options=no_milters")
    original = host.snapshot_configuration()

    process = host.run_nbmilter("setup", "--yes", check=False)
    assert process.returncode == 1 and "Configuring Postfix" in process.stdout
    assert "All changes were rolled back" in process.stderr
    assert host.snapshot_configuration() == original
    assert "nothing to undo" in host.run_nbmilter("setup", "--undo", check=False).stderr
    assert host.run_shell("grep -ls 'serve$' /proc/[0-9]*/cmdline || true") == ""
    assert "X-Spam-Score" not in deliver_message(host, "unfiltered")
