"""The edits of the settings and of Postfix's files, on copies."""

import os

import pytest

from nbmilter.config.listeners import MilterSettings
from nbmilter.config.loader import DEFAULT_PATH, parse_settings
from nbmilter.config.report_addresses import ReportAddressSettings
from nbmilter.config.root import Settings
from nbmilter.errors import ConflictError, InvalidInputError
from nbmilter.setup.placement import choose_placement
from nbmilter.setup.postfix_editor import edit_postfix_copy, query_postconf
from nbmilter.setup.postfix_hooks import connect_postfix, find_public_listeners
from nbmilter.setup.record import SetupRecord
from nbmilter.setup.service import build_service_files, read_packaged_file
from nbmilter.setup.settings_editor import set_setting
from tests.support.basics import require_program

pytestmark = pytest.mark.slow

MILTER_SETTINGS = Settings(milter=MilterSettings())
CLEANUP = "cleanup unix n - y - 0 cleanup\n"
SMTP = "smtp inet n - y - - smtpd\n"


@pytest.fixture
def write_postfix_files(tmp_path, monkeypatch):
    require_program("postconf", root=True)
    monkeypatch.setenv("MAIL_CONFIG", str(tmp_path))
    monkeypatch.setattr("nbmilter.setup.placement.is_daemon_healthy", lambda _: False)
    monkeypatch.setattr("nbmilter.setup.placement._can_bind", lambda *_: True)

    def write_files(master_cf, main_cf=""):
        (tmp_path / "master.cf").write_text(CLEANUP + master_cf)
        (tmp_path / "main.cf").write_text(f"compatibility_level = 3.6\n{main_cf}")
        os.utime(tmp_path / "main.cf", (0, 0))

    return write_files


@pytest.mark.parametrize(
    "text",
    [
        "",
        "workers: 2",
        "http:\n",
        "http:  # comment\n    listen: 127.0.0.1:1\nworkers: 2\n",
        "http:\n  base_url: https://old.test\n",
        read_packaged_file("nbmilter.yaml"),
    ],
    ids=len,
)
def test_setting_is_set_and_others_are_kept(text):
    before = parse_settings(DEFAULT_PATH, text.encode())
    edited_text = set_setting(text, "http.base_url", '"https://new.test"')
    after = parse_settings(DEFAULT_PATH, edited_text.encode())
    assert after.http.base_url == "https://new.test"
    assert (after.workers, after.http.listen) == (before.workers, before.http.listen)


def test_flow_section_is_refused():
    with pytest.raises(InvalidInputError, match=r"Set `http\.base_url`"):
        set_setting("http: {listen: 1}\n", "http.base_url", "https://new.test")


def test_unit_names_program_and_state_directory(tmp_path):
    unit = build_service_files(["/my apps/50%/nbmilter"], [tmp_path])[1].content.decode()
    assert "ExecStart='/my apps/50%%/nbmilter' serve" in unit
    assert f"ReadWritePaths=-{tmp_path} " in unit and "/opt/nbmilter" not in unit


def test_ports_of_stopped_content_filter_are_avoided(write_postfix_files):
    write_postfix_files(
        f"{SMTP}127.0.0.1:10025 inet n - y - - smtpd -o content_filter=\n",
        "content_filter = amavis:[127.0.0.1]:10026\n",
    )
    values, _ = choose_placement(Settings(), find_public_listeners(Settings(), None))
    assert values == {"proxy.listen": '"127.0.0.1:10027"', "proxy.upstream": '"127.0.0.1:10028"'}


def test_other_proxy_filter_is_refused(write_postfix_files):
    write_postfix_files(f"{SMTP}  -o smtpd_proxy_filter=127.0.0.1:10025\n")
    with pytest.raises(ConflictError, match="smtpd_proxy_filter"):
        choose_placement(Settings(), find_public_listeners(Settings(), None))


def test_proxy_is_added_behind_postscreen(write_postfix_files):
    write_postfix_files("smtp inet n - y - 1 postscreen\nsmtpd pass - - y - - smtpd\n")
    with edit_postfix_copy() as editor:
        connect_postfix(editor, Settings(), find_public_listeners(Settings(), None))
        assert editor.read_options("smtp/inet") == {}
        assert editor.read_options("smtpd/pass") == {"smtpd_proxy_filter": "127.0.0.1:10025"}


def test_content_filter_gets_released_mail_and_skips_second_scan(write_postfix_files):
    write_postfix_files(
        f"{SMTP}  -o content_filter=amavis:[127.0.0.1]:10024\n"
        "127.0.0.1:10025 inet n - y - - smtpd\n"
    )
    with edit_postfix_copy() as editor:
        connect_postfix(editor, MILTER_SETTINGS, find_public_listeners(MILTER_SETTINGS, None))
        assert editor.read_options("127.0.0.1:10025/inet") == {"smtpd_milters": ""}
        assert "amavis" in editor.read_options("127.0.0.1:925/inet")["content_filter"]


def test_revert_keeps_later_edits_and_real_files_are_untouched(write_postfix_files, tmp_path):
    write_postfix_files(
        f"{SMTP}submission inet n - y - - smtpd -v -o {{ smtpd_banner = a b }}\n",
        f"config_directory = {tmp_path}\nsmtpd_milters = unix:dkim\n",
    )
    original_text = (tmp_path / "master.cf").read_text()
    with edit_postfix_copy() as editor:
        original_values = editor.read_effective_values()
        connect_postfix(editor, MILTER_SETTINGS, find_public_listeners(MILTER_SETTINGS, None))
        milters = editor.read_parameter("smtpd_milters")
        query_postconf("-e", f"smtpd_milters={milters} unix:dmarc", "biff=no")
        query_postconf("-Pe", "127.0.0.1:925/inet/syslog_name=released")
        custom_options = editor.revert_edits(SetupRecord(postfix_edits=editor.edits))
        assert editor.read_effective_values() - original_values == {
            "biff = no",
            "smtpd_milters = unix:dkim, unix:dmarc",
        }
        assert query_postconf("-M", "submission/inet").endswith("-v -o {smtpd_banner=a b}")
    assert custom_options == {"127.0.0.1:925/inet": {"syslog_name": "released"}}
    assert (tmp_path / "master.cf").read_text() == original_text


def test_report_addresses_are_applied_and_reverted_after_a_later_edit(write_postfix_files):
    write_postfix_files(SMTP, "smtpd_recipient_restrictions = reject_unlisted_recipient\n")
    addresses = ReportAddressSettings(spam=("spam@example.test",))
    settings = Settings(milter=MilterSettings(), report_addresses=addresses)
    with edit_postfix_copy() as editor:
        connect_postfix(editor, settings, find_public_listeners(settings, None))
        assert "spam@example.test" in query_postconf("-xh", "virtual_alias_maps")
        restrictions = editor.read_parameter("smtpd_recipient_restrictions")
        query_postconf("-e", f"smtpd_recipient_restrictions={restrictions}, permit")
        editor.revert_edits(SetupRecord(postfix_edits=editor.edits))
        assert "nbmilter_report" not in query_postconf("-n")
        restrictions = editor.read_parameter("smtpd_recipient_restrictions")
        assert restrictions == "reject_unlisted_recipient, permit"
