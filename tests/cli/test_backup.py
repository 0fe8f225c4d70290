"""`backup`, `restore` and `move-store`."""

import os
import stat
import subprocess

from nbmilter.storage import open_store
from nbmilter.util.files import lock_file
from tests.support.mail import make_spam
from tests.support.training import (
    quarantine_content,
)


def test_backup_and_restore(site, trained_store, run_command, tmp_path):
    quarantine_id, model = (
        quarantine_content(trained_store, make_spam()),
        site.settings.model_path.read_bytes(),
    )
    run_command("backup", file := tmp_path / "saved")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "is not a backup" in run_command("backup", site.config, exit_code=1)
    assert "add --replace" in run_command("restore", file, exit_code=1)
    site.configure(state_dir=str(tmp_path / "new"))
    assert "there is no store" in run_command("backup", file, exit_code=1)
    assert "300 lessons, 1 quarantined message" in run_command("restore", file)
    assert site.settings.model_path.read_bytes() == model
    assert open_store(site.settings).quarantine.read_content(quarantine_id) == make_spam()
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "new").rglob("*"))


def test_move_store(site, trained_store, run_command, postgresql):
    quarantine_id, url = (
        quarantine_content(trained_store, make_spam()),
        postgresql.create_database(),
    )
    with lock_file(site.state_dir / "daemon.lock"):
        assert "stop the daemon" in run_command("move-store", url, exit_code=1)
    assert "300 lessons, 1 quarantined message" in run_command("move-store", url)
    assert "already has nbmilter data" in run_command("move-store", url, exit_code=1)
    site.configure(store=url)
    assert run_command("status", "--json")["is_up_to_date"]
    store = open_store(site.settings)
    assert store.quarantine.read_content(quarantine_id) == make_spam()
    store.close()


def test_backup_refuses_terminal_output(site):
    primary_fd, secondary_fd = os.openpty()
    with os.fdopen(primary_fd, "rb"), os.fdopen(secondary_fd, "wb") as terminal:
        process = subprocess.run(
            site.build_command("backup", "-"), stdout=terminal, stderr=subprocess.PIPE
        )
    assert process.returncode == 1 and b"a file or a pipe" in process.stderr
