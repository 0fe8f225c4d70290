import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from nbmilter.cli import doctor, root_command
from nbmilter.diagnostics import store_checks
from nbmilter.diagnostics.finding import Finding
from nbmilter.training.feedback_paths import SET_ASIDE_DIRECTORY
from tests.support.basics import wait_until
from tests.support.mail import make_gtube
from tests.support.receiver import Receiver
from tests.support.site import Site


def run_command(*arguments):
    return CliRunner().invoke(root_command, arguments, catch_exceptions=False)


def test_status_check_reports_each_state(tmp_path):
    site = Site(tmp_path)

    def run_check(*arguments):
        result = site.run("status", "--check", *arguments, check=False)
        return result.returncode, result.stdout.splitlines()[0]

    assert run_check()[0] == 2
    site = Site(tmp_path / "trained")
    site.train()
    assert run_check() == (
        0,
        "NBMILTER OK - The filter is ready. | "
        "ham_lessons=600 spam_lessons=300 waiting_batches=0 corrections_7d=0",
    )
    (site.state_dir / "model").rename(tmp_path / "model")
    assert run_check()[0] == 2
    (tmp_path / "model").rename(site.state_dir / "model")
    directory = site.state_dir / "feedback" / SET_ASIDE_DIRECTORY
    directory.mkdir(parents=True)
    (directory / "file").touch()
    code, line = run_check()
    assert (code, line[:34]) == (1, "NBMILTER WARNING - 1 dropped file ")
    assert run_check("--no-such-option")[0] == run_check("--json")[0] == 3
    site.configure(store=f"postgresql://127.0.0.1:{site.port}/absent")
    assert run_check()[0] == 2
    site.configure(workers="many")
    code, line = run_check()
    assert (code, line[:16]) == (3, "NBMILTER UNKNOWN")


@pytest.mark.parametrize(
    ("levels", "expected_code", "expected_line"),
    [
        (["ok"], 0, "OK - 1 checks passed | problems=0 warnings=0"),
        (["ok", "warning"], 1, "WARNING - warning: a/b. Fix. | problems=0 warnings=1"),
        (["warning", "problem"], 2, "CRITICAL - problem: a/b. Fix. | problems=1 warnings=1"),
    ],
)
def test_doctor_check_reports_most_severe_finding(
    tmp_path, monkeypatch, levels, expected_code, expected_line
):
    findings = [Finding(level, level, "a|b", "Fix.") for level in levels]
    monkeypatch.setattr(doctor, "run_checks", lambda *_: findings)
    result = Site(tmp_path).run("doctor", "--check", check=False)
    assert result.returncode == expected_code
    assert result.stdout.splitlines()[0] == f"NBMILTER {expected_line}"


@pytest.mark.parametrize(
    ("version", "has_bug"),
    {
        (3, 40, 1): True,
        (3, 44, 6): False,
        (3, 46, 1): True,
        (3, 50, 6): True,
        (3, 50, 7): False,
        (3, 51, 2): True,
        (3, 51, 3): False,
    }.items(),
)
def test_doctor_warns_of_wal_reset_bug(tmp_path, monkeypatch, version, has_bug):
    monkeypatch.setattr(store_checks.sqlite3, "sqlite_version_info", version)
    findings = store_checks.check_store_and_model(Site(tmp_path).settings)
    assert any("WAL-reset" in finding.text for finding in findings) == has_bug


def test_man_page_has_every_command_and_no_warning():
    page = run_command("man").stdout
    command = ["groff", "-man", "-Tascii", "-ww", "-P-cbou"]
    result = subprocess.run(command, input=page, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    titles = set(re.findall(r"(?m)^   nbmilter (.+)$", result.stdout))
    assert titles > {*root_command.list_commands(None), "quarantine confirm", "allow add"}
    assert "--since WHEN" in result.stdout


def test_bash_completes_subcommands():
    script = run_command("completion", "bash").stdout
    script += "COMP_WORDS=(nbmilter quarantine co); COMP_CWORD=2\n"
    script += "_nbmilter_completion nbmilter; echo $COMPREPLY"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert output == b"confirm\n"


def test_json_log_and_quarantine_commands(tmp_path):
    site = Site(tmp_path)
    site.train()
    with Receiver(site.upstream_port):
        site.start(os.environ | {"NBMILTER_LOG_FORMAT": "json"})
        try:
            for subject in ('A "quoted" subject', "Another"):
                site.send(make_gtube(subject))
            wait_until(lambda: "Another" in site.read_log(), "the log line")
        finally:
            site.stop()
    records = [json.loads(line) for line in site.read_log().splitlines()]
    mail = next(record["mail"] for record in records if "mail" in record)
    assert (mail["action"], mail["subject"]) == ("quarantined", 'A "quoted" subject')
    assert len(site.run_json("quarantine", "list", "--since=1h")) == 2
    assert site.run_json("quarantine", "list", "--since=2999-01-01") == []
    assert site.run("quarantine", "list", "--since=soon", check=False).returncode == 2
    result = site.run("quarantine", "confirm", "absent", mail["quarantine_id"], check=False)
    assert (result.returncode, result.stdout[:9]) == (1, "Confirmed")
    (event,) = site.run_json("lessons", "list", "--source=confirm")
    assert (event["label"], event["subject"]) == ("spam", mail["subject"])
