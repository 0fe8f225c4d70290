import os
import pwd
import shutil
import subprocess
import sys

import pytest

from scripts.references import ROOT
from tests.support.basics import require_program
from tests.support.mail import make_gtube


@pytest.mark.parametrize("drop_ins", [[], ["port-25.conf"]])
def test_unit_is_valid_and_hardened(tmp_path, drop_ins):
    analyze = require_program("systemd-analyze")
    unit = tmp_path / "nbmilter.service"
    text = (ROOT / "systemd/nbmilter.service").read_text()
    unit.write_text(text.replace("/opt/nbmilter/bin/nbmilter", sys.executable))
    (tmp_path / "nbmilter.service.d").mkdir()
    for name in drop_ins:
        shutil.copy(ROOT / "systemd" / name, tmp_path / "nbmilter.service.d")
    subprocess.run([analyze, "verify", "--recursive-errors=no", unit], check=True)
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", unit], check=True)


def test_commands_run_by_root_create_no_root_owned_files(site, receiver):
    require_program("chown", root=True)
    owner = pwd.getpwnam("nobody")
    site.state_dir.mkdir(0o700)
    os.chown(site.state_dir, owner.pw_uid, owner.pw_gid)
    site.train(ham_count=30, spam_count=30)
    site.start().send(make_gtube())
    site.run("quarantine", "release", site.list_quarantined()[0]["id"])
    site.run("console")
    site.run("backup", site.directory / "backup")
    site.run("restore", "--replace", site.directory / "backup")
    site.run("lessons", "forget", "1")
    site.run("doctor", check=False)
    site.process.kill()  # So that SQLite's side files stay.
    site.process.wait()
    assert [path for path in site.state_dir.rglob("*") if path.owner() != "nobody"] == []
