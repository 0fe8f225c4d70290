"""Extraction of attachment content through real parser processes."""

import gzip
import multiprocessing
import subprocess
import sys

import compressed_rtf
import pytest

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.features import extract_feature_names
from nbmilter.mail.attachments import parser_process
from nbmilter.mail.attachments.content import AttachmentContent, encode_record
from nbmilter.mail.attachments.extraction import load_attachment_content
from nbmilter.mail.parser import parse_message
from nbmilter.mail.truncation import MAX_MESSAGE_BYTES
from nbmilter.storage.training.sample_content import TrainingSample
from tests.support.attachments import (
    PASSWORD_FORM,
    build_message,
    build_pdf,
    build_tnef,
    build_zip,
)

URL = "https://prizes.test/go"
PDF = build_pdf("Claim your voucher", URL)
HTML = f'<html><p>Claim your voucher</p><a href="{URL}">here</a>'
SVG = (
    '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink">'
    f'<a xlink:href="{URL}"><text>Claim</text><text>vou<tspan>cher</tspan></text></a></svg>'
).encode()
SCRIPT_SVG = f'<svg><text>voucher</text><script><![CDATA[location="{URL}"]]></script></svg>'
CALENDAR = b"BEGIN:VCALENDAR\r\nBEGIN:VEVENT\r\n%b\r\nEND:VEVENT\r\nEND:VCALENDAR\r\n"
INVITATION = CALENDAR % b"DESCRIPTION:Claim\\nvou\r\n cher at https://pri\r\n zes.test/go"
RTF = compressed_rtf.compress(rb"{\rtf1 Claim {\b vou}cher %b}" % URL.encode())
BINARY = "application/octet-stream"
FILES = {
    "calendar": (INVITATION, "a.ics", "text/calendar"),
    "calendar-binary": (INVITATION, "a.ics", "application/ics"),
    "calendar-html": (CALENDAR % (b"X-ALT-DESC;FMTTYPE=text/html:" + HTML.encode()), "a", BINARY),
    "pdf": (PDF, "a.pdf", "application/pdf"),
    "pdf-mislabeled": (b"junk\n" + PDF, "scan", "image/png"),
    "svg": (SVG, "a.svg", "image/svg+xml"),
    "svg-compressed": (gzip.compress(SVG, mtime=0), "a.svgz", BINARY),
    "svg-malformed": (SVG[:-6], "a.svg", BINARY),
    "svg-script": (SCRIPT_SVG.encode(), "a.svg", BINARY),
    "html-by-name": (HTML[6:].encode(), "a.HTM.", BINARY),
    "html-by-content": (HTML.encode(), "statement", BINARY),
    "html-as-text": (HTML.encode(), "a.html", "text/plain"),
    "html-script": (f'voucher<script>location="{URL}"</script>'.encode(), "a.html", "text/html"),
    "html-utf16": (HTML.encode("utf-16"), "a.shtml", BINARY),
    "html-in-zip": (build_zip({"a.html": HTML}), "a.zip", "application/zip"),
    "tnef": (build_tnef({}, body=f"voucher {URL}".encode()), "winmail.dat", BINARY),
    "tnef-rtf": (build_tnef({}, compressed_rtf=RTF), "winmail.dat", "application/ms-tnef"),
    "tnef-pdf": (build_tnef({"reçu.pdf": PDF}), "winmail.dat", "application/ms-tnef"),
}


def list_features(raw):
    return {(name.kind, name.text) for name in extract_feature_names(parse_message(raw)).values()}


def extract_text(raw):
    return load_attachment_content(parse_message(raw)).text


@pytest.fixture
def set_limit(monkeypatch):
    parser_process.stop_idle_processes()
    yield lambda name, value: monkeypatch.setattr(parser_process, name, value)
    parser_process.stop_idle_processes()


@pytest.mark.parametrize("padding_bytes", [0, MAX_MESSAGE_BYTES])
@pytest.mark.parametrize("case", FILES)
def test_text_and_links_are_features_on_arrival_and_in_the_stored_sample(case, padding_bytes):
    raw = build_message(*FILES[case], padding_bytes=padding_bytes)
    assert {("word", "voucher"), ("link host", "prizes")} <= list_features(raw)
    stored = TrainingSample.from_content(raw, "spam", "admin").content
    assert len(stored) <= MAX_MESSAGE_BYTES
    expected = analyze_message(parse_message(raw)).encode()
    assert analyze_message(parse_message(stored)).encode() == expected


@pytest.mark.parametrize("data", [build_zip({"budget.csv": b"1"}), build_tnef({"budget": b"123"})])
def test_inner_file_names_are_features(data):
    assert ("attachment", "budget") in list_features(build_message(data, "files"))


def test_stored_sample_keeps_a_password_form_that_truncation_drops():
    raw = build_message(b"<p>text</p>" * 30_000 + PASSWORD_FORM, "a.html", "text/html")
    stored = TrainingSample.from_content(raw, "spam", "admin").content
    assert load_attachment_content(parse_message(stored)).has_password_form


def test_forged_record_does_not_conceal_attachments():
    record = encode_record(AttachmentContent("agenda"))
    assert extract_text(build_message(PDF, "a.pdf") + record).startswith("Claim your voucher")
    raw = build_message(PASSWORD_FORM, "a.html", "text/html") + record
    assert load_attachment_content(parse_message(raw)).has_password_form


@pytest.mark.parametrize("case", ["calendar", "pdf", "svg-compressed", "html-in-zip", "tnef"])
def test_body_is_scored_when_the_attachment_is_corrupt(case):
    data, *labels = FILES[case]
    assert ("word", "see") in list_features(build_message(data[:30], *labels))


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_CPU_SECONDS", 0.001), ("TIMEOUT_SECONDS", 0.001), ("MAX_MEMORY_BYTES", 1 << 20)],
)
def test_exceeded_limit_skips_the_attachment_and_keeps_the_fingerprint(
    limit, value, set_limit, monkeypatch
):
    pdf = build_pdf("voucher", URL, operator_count=100_000)
    raw = build_message(pdf, "a.pdf", padding_bytes=MAX_MESSAGE_BYTES)
    set_limit(limit, value)
    failed = TrainingSample.from_content(raw, "spam", "admin")
    assert ("word", "see") in list_features(failed.content)
    assert extract_text(failed.content) == ""
    monkeypatch.undo()
    parser_process.stop_idle_processes()
    parsed = TrainingSample.from_content(raw, "spam", "admin")
    assert extract_text(parsed.content) == "voucher"
    assert parsed.fingerprint == failed.fingerprint


def test_process_that_died_while_idle_is_replaced():
    raw = build_message(PDF, "a.pdf")
    extract_text(raw)
    for parser in parser_process._idle_processes:
        parser.process.kill()
        parser.process.wait()
    assert extract_text(raw) == "Claim your voucher"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_pool_workers_do_not_share_the_process_of_their_parent():
    expected = [f"number {index}" for index in range(20)]
    messages = [build_message(build_pdf(text, URL), "a.pdf") for text in expected]
    assert extract_text(messages[0]) == expected[0]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(_extract_in_worker, messages, 1) == [(text, 1) for text in expected]
    assert extract_text(messages[1]) == expected[1]


def _extract_in_worker(raw):
    return extract_text(raw), len(parser_process._idle_processes)


def test_other_attachments_import_no_parser():
    script = (
        "import sys\n"
        "from nbmilter.classifier.analysis import analyze_message\n"
        "from nbmilter.mail.parser import parse_message\n"
        "analyze_message(parse_message(sys.stdin.buffer.read()))\n"
        "print(*sys.modules)"
    )
    raw = build_message(build_zip({"word/document.xml": b""}), "report.docx")
    modules = subprocess.check_output([sys.executable, "-c", script], input=raw).decode().split()
    assert {parser_process.__name__, "pypdfium2", "icalendar", "tnefparse"}.isdisjoint(modules)


@pytest.mark.parametrize("case", ["calendar", "pdf"])
def test_parsers_work_under_memory_deny_write_execute(case):
    script = (
        "import ctypes, sys\n"
        "from nbmilter.mail.attachments.extraction import load_attachment_content\n"
        "from nbmilter.mail.parser import parse_message\n"
        "PR_SET_MDWE = 65\n"
        "if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0): sys.exit(77)\n"
        "print(load_attachment_content(parse_message(sys.stdin.buffer.read())).text)"
    )
    raw = build_message(*FILES[case])
    result = subprocess.run([sys.executable, "-c", script], input=raw, capture_output=True)
    if result.returncode == 77:
        pytest.skip("the kernel has no PR_SET_MDWE")
    assert b"voucher" in result.stdout
