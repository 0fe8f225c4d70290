"""A copy of this machine, with its stock Postfix and Dovecot, in private namespaces."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.basics import SYSTEM_PATH, require_program

# Writes go to a tmpfs, and the network has only a loopback interface.
_INIT_SCRIPT = r"""
set -e
mount -t tmpfs tmpfs "$1"
for directory in /etc /var /usr/local /home /root; do
    mkdir -p "$1/upper$directory" "$1/work$directory"
    mount -t overlay overlay "$directory" \
        -o "lowerdir=$directory,upperdir=$1/upper$directory,workdir=$1/work$directory"
done
chmod 711 /root  # In the overlay only. The checkout or its Python may be there.
mount -t tmpfs -o mode=755 tmpfs /run
"$2" -c 'import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up'
rm -f /etc/resolv.conf /usr/local/bin/nbmilter
echo nameserver 127.0.0.1 > /etc/resolv.conf
cp /usr/share/postfix/main.cf.debian /etc/postfix/main.cf
cp /usr/share/postfix/master.cf.dist /etc/postfix/master.cf
postconf myhostname=mx.example.test mydestination=example.test mynetworks=127.0.0.1/32 \
    inet_protocols=ipv4 alias_maps= home_mailbox=Maildir/ maillog_file=/var/log/postfix.log \
    smtpd_peername_lookup=no
touch -d yesterday /etc/postfix/*.cf
printf 'ssl = no\nssl_cert =\nssl_key =\nlisten = 127.0.0.1\n' > /etc/dovecot/conf.d/10-ssl.conf
useradd --create-home recipient
postfix start
dovecot
echo ready
read -r line
"""
_SEND_SCRIPT = """
import smtplib, sys
with smtplib.SMTP("127.0.0.1", 25, "client.test", source_address=("127.0.0.2", 0)) as client:
    client.sendmail(sys.argv[1], ["recipient@example.test"], sys.stdin.read())
"""


class Host:
    def __init__(self, pid):
        self._pid = pid

    def run(self, *command, check=True, input=""):
        namespaces = ["--mount", "--net", "--pid", f"--target={self._pid}"]
        process = subprocess.run(
            ["nsenter", *namespaces, "--", *map(str, command)],
            input=input,
            capture_output=True,
            text=True,
            env={"PATH": f"/usr/local/sbin:{SYSTEM_PATH}"},
        )
        assert not check or process.returncode == 0, process.stdout + process.stderr
        return process

    def run_shell(self, script, **options):
        return self.run("sh", "-ec", script, **options).stdout

    def run_nbmilter(self, *arguments, **options):
        return self.run(sys.executable, "-m", "nbmilter", *arguments, **options)

    def install_program(self, name, script):
        """Put the shell `script` first in the search path, as `name`."""
        path = f"/usr/local/sbin/{name}"
        self.run_shell(f"cat > {path}; chmod 755 {path}", input=f"#!/bin/sh\n{script}")

    def send_message(self, content, sender="sender@client.test"):
        self.run(sys.executable, "-c", _SEND_SCRIPT, sender, input=content)

    def read_mailbox(self):
        return self.run_shell("cat /home/recipient/Maildir/new/* || true")

    def snapshot_configuration(self):
        """Return the mode, owner and hash of each file, except the backups that useradd makes."""
        selection = "find /etc /usr/local/bin ! -name '*-' ! -name .pwd.lock"
        script = rf"{selection} -printf '%p %m %U %G %l\n'; {selection} -type f -exec md5sum {{}} +"
        return set(self.run_shell(script).splitlines())


@contextmanager
def start_host():
    for program in ("postfix", "dovecot", "sievec", "nsenter"):
        require_program(program, root=True)
    namespaces = ["--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _INIT_SCRIPT, "init", directory, sys.executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": SYSTEM_PATH},
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"ready\n"
            yield Host(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()))
        finally:
            process.kill()
