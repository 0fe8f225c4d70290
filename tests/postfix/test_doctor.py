import json
import os
import re

import pytest
import yaml

from tests.support.basics import find_free_port, require_program
from tests.support.deployment import PLACEMENTS, start_deployment


@pytest.fixture
def find_issues(monkeypatch):
    def find_issues(mx):
        """Return the text of each finding that is not ok, by topic."""
        monkeypatch.setenv("MAIL_CONFIG", str(mx.postfix.config_dir))
        result = mx.site.run("doctor", "--json", check=False)
        rows = [row for row in map(json.loads, result.stdout.splitlines()) if row["level"] != "ok"]
        assert all(row["fix"] for row in rows)
        assert result.returncode == any(row["level"] == "problem" for row in rows)
        return {row["topic"]: row["text"] for row in rows}

    return find_issues


def use_postfix_files(directory, main_cf, master_cf, monkeypatch):
    for name, text in (("main.cf", main_cf), ("master.cf", master_cf)):
        (directory / name).write_text(text)
        os.utime(directory / name, (0, 0))  # postconf waits if the file was just modified.
    monkeypatch.setenv("MAIL_CONFIG", str(directory))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_doctor_reports_only_the_untrained_model(placement, find_issues, tmp_path):
    with start_deployment(placement, tmp_path) as mx:
        assert list(find_issues(mx)) == ["model"]
        assert mx.site.run("health").stdout == "ok\n"
        assert mx.pop_delivered() == []


def test_doctor_reports_proxy_misconfiguration(find_issues, tmp_path):
    def remove_options(generated):
        return re.sub(r"  -o (message_size_limit|smtpd_proxy_filter)=.*\n", "", generated)

    with start_deployment(
        "before-queue", tmp_path, edit=remove_options, allow=["shop.example"]
    ) as mx:
        mx.site.stop()
        mx.site.state_dir.chmod(0o755)
        issues = find_issues(mx)
        assert "never matches" in issues["settings"]
        assert "other users" in issues["permissions"]
        assert "does not answer" in issues["daemon"]
        assert "no smtpd_proxy_filter" in issues["postfix"]
        assert "no room" in issues["size"]
        assert mx.site.run("health", check=False).returncode == 1
        mx.postfix.stop()
        assert "can't connect" in find_issues(mx)["upstream"]
        mx.site.config.write_text("wrokers: 1")
        assert list(find_issues(mx)) == ["settings"]


@pytest.mark.parametrize(
    ("placement", "line"),
    [("before-queue", "smtpd_milters = inet:127.0.0.1:9"), ("after-queue", "content_filter = x:y")],
)
def test_doctor_reports_a_bypassed_filter(placement, line, site, tmp_path, monkeypatch):
    site.configure(proxy={"placement": placement})
    use_postfix_files(tmp_path, f"{line}\n", "", monkeypatch)
    assert f"({line.split()[-1]}) does not see" in site.run("doctor", check=False).stdout


def test_doctor_reports_an_open_relay(find_issues, tmp_path):
    with start_deployment("front", tmp_path, main_cf="mynetworks = 0.0.0.0/0\n") as mx:
        assert "would relay" in find_issues(mx)["relay"]


def test_doctor_reports_missing_xclient_authorization(find_issues, tmp_path):
    def remove_xclient(generated):
        return re.sub(r"  -o smtpd_authorized_xclient_hosts=.*\n", "", generated)

    with start_deployment(
        "milter", tmp_path, edit=remove_xclient, limits={"message_size": "1MB"}
    ) as mx:
        issues = find_issues(mx)
        assert "smtpd_authorized_xclient_hosts" in issues["release"]
        assert "admits mail that nbmilter refuses" in issues["size"]


@pytest.mark.parametrize(
    ("placement", "new_placement", "expected_text"),
    [
        ("before-queue", "after-queue", "smtpd_proxy_filter is left"),
        ("after-queue", "before-queue", "content_filter is left"),
        ("milter", "before-queue", "the milter is off"),
    ],
)
def test_doctor_reports_stale_placement_settings(
    placement, new_placement, expected_text, find_issues, tmp_path
):
    with start_deployment(placement, tmp_path) as mx:
        settings = yaml.safe_load(mx.site.config.read_text())
        listener = settings.pop("milter", None) or settings["proxy"]
        listener.pop("reinjection", None)
        settings["proxy"] = listener | {"placement": new_placement}
        mx.site.config.write_text(yaml.safe_dump(settings))
        assert expected_text in find_issues(mx)["postfix"]


@pytest.mark.parametrize("chroot", ["y", "n"])
def test_commands_follow_the_listener_chroot(chroot, site, tmp_path, monkeypatch):
    require_program("postconf")
    path = "/var/spool/postfix/nbmilter/milter.sock"
    main_cf, master_cf = f"smtpd_milters = unix:{path}\n", f"smtp inet n - {chroot} - - smtpd\n"
    use_postfix_files(tmp_path, main_cf, master_cf, monkeypatch)
    settings = yaml.safe_load(site.config.read_text())
    settings["milter"] = {
        "listen": f"unix:{path}",
        "upstream": find_free_port(),
        "reinjection": find_free_port(),
    }
    site.config.write_text(yaml.safe_dump(settings))
    lines = site.run("postfix-config").stdout.splitlines()
    assert {line.split()[4] for line in lines if re.match(r"\S+ (inet|unix) ", line)} == {chroot}
    is_unreachable = "no smtpd_milters leads" in site.run("doctor", check=False).stdout
    assert is_unreachable == (chroot == "y")
