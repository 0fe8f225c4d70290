import subprocess
import sys

import pytest

from nbmilter.config.loader import SettingsError, load_settings


def load_text(tmp_path, text):
    (tmp_path / "settings").write_text(text)
    return load_settings(tmp_path / "settings")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('deny: ["*.exe"]', 'attachment: "*.exe", action: quarantine'),
        ("deny: [invoice.pdf]", 'attachment: "*.pdf"'),
        ("deny: [viagra]", "not a top-level domain"),
        ('deny: ["*casino.com"]', "wildcards and regular expressions do not work"),
        ('deny: ["sales@*"]', "wildcards and regular expressions do not work"),
        ("deny: ['.+@spam.example']", "wildcards and regular expressions do not work"),
        ("deny: ['mailto:a@spam.example']", "one plain address"),
        ("deny: [{sender: 192.0.2.1}]", "belongs in `network`"),
        ("deny: [{network: 192.0.2.1, except_networks: 192.0.2.0/24}]", "contains all of"),
        ("allow: [root@localhost]", "unauthenticated: true"),
        ("rules: [{header: X-Virus, score: 1}]", "give the rule a name"),
        ("rules: [{name: A, score: 1}]", "add a condition"),
        ("rules: [{name: A, header: X-Virus}]", "either a `score`"),
        ("rules: [{name: A, header: X-Virus, score: 1, action: flag}]", "either a `score`"),
        ("rules: [{name: A, header: X-Virus, score: 0}]", "from -10 to 10"),
        ("rules: [{name: A, header: 'X-Virus: yes', score: 1}]", "its value in `pattern`"),
        ("rules: [{name: A, pattern: a, score: 1}]", "add the header"),
        (r"rules: [{name: A, header: To, pattern: '(a)\1', score: 1}]", "no backreferences"),
        (r'rules: [{name: A, header: To, pattern: "\bx", score: 1}]', "single quotes"),
        ("rules: [{name: A, header: To, pattern: /x/i, score: 1}]", "enclosing slashes"),
        ("rules: [{name: A, attachment: .exe, score: 1}]", '"*.exe"'),
        ("rules: [{name: A, attachment: [], score: 1}]", "an empty list"),
        ("rules: [{name: A, link_domain: 'https://a.example/', score: 1}]", "only the domain"),
        ("rules: [{name: A, check: SPF_BAD, score: 1}]", "SPF_FAIL"),
        ("rules: [{name: A, header: From, pattern: a, score: -1}]", "anyone can forge"),
        ("rules: [{name: A, header: To, score: 1}, {name: a, header: Cc, score: 1}]", "named A"),
    ],
)
def test_entry_that_cannot_work_is_refused_with_a_replacement(tmp_path, text, expected):
    with pytest.raises(SettingsError) as error:
        load_text(tmp_path, text)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    "entry", ["*.ru", ".za", "zip", "*@a.example", "root@myhost", "a.corp", "srs0=a=b@x.example"]
)
def test_entry_that_can_match_is_accepted(tmp_path, entry):
    assert load_text(tmp_path, f"deny: ['{entry}']").deny[0].sender == entry.lstrip("*.@")


def test_error_names_the_line_of_the_invalid_rule(tmp_path):
    with pytest.raises(SettingsError, match=r"settings:3: rules\.name"):
        load_text(tmp_path, "rules:\n- {name: A, header: To, score: 1}\n- {header: To, score: 1}")


def test_re2_is_not_imported_without_rules():
    code = "import sys, nbmilter.filtering.scanner as s; s.Settings(); print('re2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
