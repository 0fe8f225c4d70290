from email.message import EmailMessage

import pytest

from nbmilter.mail.preview import MAX_PREVIEW_CHARACTERS, extract_preview


@pytest.mark.parametrize(
    ("html", "expected_text"),
    [
        ("<div><div>one</div></div><div>two</div>", "one\ntwo"),
        ("<h1>one</h1>\n<p>t<b>w</b>o\nthree<br><br>four", "one\n\ntwo three\n\nfour"),
        ("<table><tr><td>a<td>b<tr><td>c &amp; d</table>", "a b\nc & d"),
        ("<pre>one\ntwo</pre>", "one\ntwo"),
        ("<style>p{}</style>seen<p style='display:none'>hidden</p>", "seen"),
        ("<img src=a>", "plain\ntext"),
    ],
)
def test_html_alternative_is_preferred_and_keeps_its_lines(html, expected_text):
    mail = EmailMessage()
    mail.set_content("plain\ntext")
    mail.add_alternative(html, subtype="html")
    assert extract_preview(mail.as_bytes()) == expected_text


def test_large_message_keeps_its_lines_and_inline_parts():
    mail = EmailMessage()
    mail.set_content("Grüße\n\n\n\naus Köln", charset="iso-8859-1", cte="base64")
    mail.add_attachment("attached " * 50_000, filename="notes.txt")
    mail.add_attachment("List footer", disposition="inline")
    assert extract_preview(mail.as_bytes()) == "Grüße\n\naus Köln\n\nList footer"


def test_long_text_is_truncated():
    assert len(extract_preview(b"\n" + b"word\n" * 100_000)) == MAX_PREVIEW_CHARACTERS
