"""The named checks on attachments, with an untrained model."""

import base64
from urllib.parse import quote

import pytest

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.evidence import adjust_untrained_score, apply_adjustments
from nbmilter.config.root import Settings
from nbmilter.mail.parser import parse_message
from tests.support.attachments import PASSWORD_FORM, build_message, build_tnef, build_zip

EXECUTABLE, DOUBLE = ["ATTACHMENT_EXECUTABLE"], ["ATTACHMENT_DOUBLE_EXTENSION"]
CONTAINERS = {
    "direct": lambda name: (b"data", name),
    "zip": lambda name: (build_zip({name: b"data"}), "files.zip"),
    "nested-zip": lambda name: (build_zip({"a.zip": build_zip({name: b"data"})}), "files.zip"),
    "tnef": lambda name: (build_tnef({name.replace("\u202e", ".pdf"): b"data"}), "winmail.dat"),
}


def list_checks(*arguments):
    analysis = analyze_message(parse_message(build_message(*arguments)))
    return [check.name for check in analysis.checks]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("setup.EXE", EXECUTABLE),
        ("setup.scr. .", EXECUTABLE),
        ("run.bat ", EXECUTABLE),
        ("drawings.pdf.exe", DOUBLE),
        ("photo.jpg      .lnk", DOUBLE),
        ("invoice.pdf.js", DOUBLE),
        ("invoice.xlsx.html", DOUBLE),
        ("invoice\u202e.exe", DOUBLE),
        ("report.v2.pdf", []),
        ("source.tar.gz", []),
        ("0001-fix-setup.exe.patch", []),
        ("example.com", []),
        ("exe", []),
    ],
)
def test_file_name_checks(container, name, expected):
    assert list_checks(*CONTAINERS[container](name)) == expected


def test_source_archives_pass():
    names = ["src/index.js", "lib/viewer.pdf.js", "gradlew.bat", "gradle/wrapper.jar"]
    files = dict.fromkeys(names, b"") | {"login.html": PASSWORD_FORM}
    assert list_checks(build_zip(files), "source.zip") == []
    assert list_checks(build_zip({"index.js": b""}), "source.zip") == []


def test_executable_is_found_after_many_other_members():
    files = {f"{index}.txt": b"" for index in range(500)} | {"setup.exe": b""}
    assert list_checks(build_zip(files), "files.zip") == EXECUTABLE


@pytest.mark.parametrize(
    "attachment",
    [
        (PASSWORD_FORM, "a.html", "text/html"),
        (PASSWORD_FORM, "a.htm"),
        (b"<svg><foreignObject>%b</foreignObject></svg>" % PASSWORD_FORM, "a.svg"),
        (b"<script>document.write(atob('%b'))" % base64.b64encode(PASSWORD_FORM), "a.html"),
        (f"<script>document.write(unescape('{quote(PASSWORD_FORM)}'))".encode(), "a.html"),
        (build_zip({"a.html": PASSWORD_FORM}), "a.zip"),
    ],
    ids=["html", "binary", "svg", "base64", "percent-encoded", "zip"],
)
def test_password_form_fails(attachment):
    assert list_checks(*attachment) == ["ATTACHMENT_PASSWORD_FORM"]


def test_other_forms_and_patches_pass():
    assert list_checks(b"<p>Your password</p><input type=text>", "a.html", "text/html") == []
    assert list_checks(b"+" + PASSWORD_FORM, "login.html.patch", "text/x-patch") == []


@pytest.mark.parametrize("name", ["drawings.pdf.exe", "invoice.pdf.html"])
def test_checks_flag_without_training_and_do_not_quarantine(name, tmp_path):
    settings = Settings(state_dir=tmp_path)
    source = analyze_message(parse_message(build_message(PASSWORD_FORM, name))).source
    score = apply_adjustments(0.0, adjust_untrained_score(source))
    assert settings.thresholds.spam <= score < settings.thresholds.quarantine


def test_inline_part_with_a_file_name_is_checked():
    raw = build_message(PASSWORD_FORM, "a.html", "text/html").replace(b"attachment;", b"inline;")
    checks = analyze_message(parse_message(raw)).checks
    assert [check.name for check in checks] == ["ATTACHMENT_PASSWORD_FORM"]
