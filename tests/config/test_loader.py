from pathlib import Path

import pytest

from nbmilter.config.loader import SettingsError, find_settings_file, load_settings
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.diagnostics.settings_checks import check_settings
from nbmilter.postfix.config_generator import PostfixConfig

CANONICAL_FILE = "thresholds:\n  spam: 4.5\n  quarantine: null\nmilter:\n  listen: 127.0.0.1:8892\n"


@pytest.fixture
def load_content(tmp_path):
    def load_content(content):
        path = tmp_path / "nbmilter.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path)

    return load_content


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_FILE.replace("\n", "\r\n"),
        CANONICAL_FILE.replace("\n", "\r"),
        CANONICAL_FILE.encode("utf-8-sig"),
        CANONICAL_FILE.encode("utf-16"),
        CANONICAL_FILE.rstrip(),
        f"---\n# A comment\n{CANONICAL_FILE}\n\nhttp:\nallow:\n",
        CANONICAL_FILE.replace("4.5", '"4.5"'),
        CANONICAL_FILE.replace("null", "off"),
        CANONICAL_FILE.replace("null", "~"),
        CANONICAL_FILE.replace("127.0.0.1:8892", "8892"),
        CANONICAL_FILE.replace("127.0.0.1", "inet:localhost"),
        '{"thresholds": {"spam": 4.5, "quarantine": null}, "milter": {"listen": 8892}}',
    ],
)
def test_encodings_and_notations_load_the_same(load_content, content):
    settings = load_content(content)
    assert settings == load_content(CANONICAL_FILE)
    assert (settings.thresholds.spam, settings.thresholds.quarantine) == (4.5, None)
    assert (settings.milter.listen.port, settings.effective_proxy) == (8892, None)


@pytest.mark.parametrize("content", ["", "# Nothing yet\n", "---\n", "thresholds:\n"])
def test_empty_file_or_section_gives_the_defaults(load_content, content):
    assert load_content(content) == Settings()
    assert str(load_content(content).effective_proxy.listen) == "127.0.0.1:10025"


def test_empty_listener_section_enables_the_listener(load_content):
    assert str(load_content("milter:\n").milter.listen) == "127.0.0.1:8891"
    assert load_content("milter: null\n").milter is None


def test_yaml_implicit_typing_is_disabled(load_content):
    settings = load_content(
        "hostname: no\ndeny: [no, 10.0.0.0/8]\nfilter_own_users: no\nproxy: {listen: 25}"
    )
    assert (settings.hostname, settings.deny[0].sender) == ("no", "no")
    assert "10.1.2.3" in settings.deny[1].network
    assert settings.filter_own_users is False
    assert str(settings.proxy.listen) == "127.0.0.1:25"


def test_units_and_relative_paths(load_content, tmp_path):
    settings = load_content("state_dir: state\nlimits: {message_size: 1.5 mb, idle_time: 2m}")
    assert settings.state_dir == tmp_path / "state"
    assert (settings.limits.message_size, settings.limits.idle_time) == (1_572_864, 120)


@pytest.mark.parametrize(
    ("content", "line", "expected_text"),
    [
        ("workers: 1\ntresholds: {}", 2, "tresholds: unknown key"),
        (
            "thresholds:\n  spam: 5\n  quarantene: 8",
            3,
            "expected one of unsure, spam, quarantine, reject",
        ),
        ("thresholds:\nspam: 5", 2, "spam: unknown key"),
        ("thresholds:\n  spam: 5,0", 2, "'5,0' is not valid: write a number such as 5.0"),
        ("thresholds: {spam: 5,5}", 1, "thresholds.5: unknown key"),
        ("thresholds:\n  spam: 50", 2, "at most 10"),
        ("thresholds:\n  spam: .nan", 2, "at most 10"),
        ("thresholds:\n  spam:\n", 2, "null"),
        ("thresholds:\n  spam:5", 2, "a space after each colon"),
        ("thresholds:\n\tspam: 5", 2, r"character '\t'"),
        ("workers: 1\nmode: filter\nworkers: 2", 3, "already set on line 1"),
        ("workers: 0", 1, "from 1"),
        ("mode: shadw", 1, "choose from filter, shadow"),
        ("state_dir:", 1, "needs a value"),
        ("\nthresholds: {spam: 9}", 2, "quarantine (8.0) is below spam (9.0)"),
        ("recipients:\n  a.example: {spam: 4}\n  b.example: {spam: 9}", 3, "below spam"),
        ("recipients:\n  a.example: {spam: 4}\n  A.example: {spam: 6}", 3, "already set"),
        ("proxy:\n  listen: 0.0.0.0:25", 2, "open relay"),
        ("proxy:\n  placement: after-queue\n  trusted_clients: [0.0.0.0/0]", 3, "open relay"),
        ("proxy:\n  listen: 10026\n  upstream: 10026", 3, "loop"),
        ("proxy:\n  listen: 127.0.0.1", 2, "HOST:PORT"),
        ("proxy:\n  listen: 70000", 2, "HOST:PORT"),
        ("limits:\n  idle_time: 300", 2, "a unit"),
        ("deny:\n  - a.example\n  - 10.0.0.1/8", 3, "host bits"),
        ("deny:\n  - two words", 2, "an address"),
        ("allow:\n  - {unauthenticated: true}", 2, "either a sender or a network"),
        ("store: mysql://db", 1, "postgresql://"),
        ('mode: "\\e[2J"', 1, "choose from"),
        ("workers: 1\n---\nworkers: 2", 2, "single document"),
        ("learning:\n  watch_spam: ~no-such-user/Junk", 2, "no such user"),
        ("state_dir: ''", 1, "the path of"),
        ('state_dir: "a\\0b"', 1, "the path of"),
        ("proxy:\n  upstream: mx..example:25", 2, "HOST:PORT"),
        ("limits:\n  message_size: 50", 2, "50 bytes would bounce"),
        pytest.param(f"limits:\n  message_size: {'9' * 400}", 2, "message_size", id="huge"),
        ("quarantine:\n  max_age: 6m", 2, "such as 30d"),
        ("quarantine:\n  keep_after_seen: 1M", 2, "such as 30d"),
        ("learning:\n  max_age: 24m", 2, "such as 30d"),
        ("allow:\n  - *@example.org", 2, "but found '@'"),
        ("deny:\n  - @example.org", 2, "character '@'"),
    ],
)
def test_error_names_file_line_and_cause(load_content, tmp_path, content, line, expected_text):
    with pytest.raises(SettingsError) as error_info:
        load_content(content)
    message = str(error_info.value)
    assert message.startswith(f"{tmp_path}/nbmilter.yaml:{line}: ")
    assert expected_text in message
    assert message.isprintable()


def test_error_names_an_invalid_encoding(load_content):
    with pytest.raises(SettingsError, match="not UTF-8"):
        load_content("# Größe\nworkers: 1".encode("cp1252"))


def test_error_names_excessive_nesting(load_content):
    with pytest.raises(SettingsError, match="nested too deeply"):
        load_content("[" * 1000)


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ("proxy:\nmilter:", "filtered twice"),
        ("trusted_verifier: mx", "can forge"),
        ("trusted_verifier: mx\nproxy: {placement: front}", "can forge"),
        ("trusted_verifier: mx\nproxy: {placement: after-queue}", None),
        ("trusted_verifier: mx\nmilter:", None),
        ("proxy: {placement: front, upstream: 'mx:26', pass_client_by: proxy-protocol}", "relay"),
        ("proxy: {placement: front, upstream: 'mx:26'}", None),
    ],
)
def test_valid_but_unsafe_settings_get_a_warning(load_content, content, expected_text):
    matches = [expected_text in warning.text for warning in check_settings(load_content(content))]
    assert matches == ([True] if expected_text else [])


def test_remote_upstream_uses_xclient_by_default(load_content):
    settings = load_content("proxy: {placement: front, upstream: 'mx.example.test:26'}")
    generated = PostfixConfig("smtp", 0, "192.0.2.9").render(settings)
    assert "haproxy" not in generated
    assert "smtpd_authorized_xclient_hosts=192.0.2.9" in generated


def test_config_option_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("NBMILTER_CONFIG", "/from/environment")
    assert find_settings_file(Path("/from/option")) == Path("/from/option")
    assert find_settings_file(None) == Path("/from/environment")


def test_reload_keeps_keys_that_require_a_restart(load_content, tmp_path):
    reloadable = ReloadableSettings(tmp_path / "nbmilter.yaml", load_content(CANONICAL_FILE))
    load_content(CANONICAL_FILE.replace("4.5", "6").replace("8892", "8893"))
    assert reloadable.reload() == ["milter"]
    assert (reloadable.current.thresholds.spam, reloadable.current.milter.listen.port) == (6, 8892)


def test_check_command_reports_errors(site):
    assert "is valid" in site.run("check").stdout
    site.config.write_text("wrokers: 2\n")
    result = site.run("check", check=False)
    assert result.returncode == 1
    assert f"{site.config}:1: wrokers: unknown key" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("workers:\xa02\nmode: shadow\n", ":1: NO-BREAK SPACE"),
        ("# Not\xa0this\nthresholds:\n\xa0\xa0spam: 4\n", ":3: NO-BREAK SPACE"),
        ("```yaml\nworkers: 2\n```\n", ":1: .*character '`'"),
        ("learning:\n  watch_spam: [\u201c/var/vmail\u201d]\n", ":2: .*quotes are curly"),
        ("hostname: \u2018mx.example.org\u2019\n", ":1: .*quotes are curly"),
    ],
)
def test_error_names_characters_from_pasted_text(load_content, content, cause):
    with pytest.raises(SettingsError, match=cause):
        load_content(content)
