"""Synthetic messages of kinds that the public corpora lack, for speed benchmarks only."""

import base64
import random
from collections.abc import Callable
from pathlib import Path

from nbmilter.demo.sample import generate_sample_message


def _build_headers_and_body(number: int) -> tuple[bytes, bytes]:
    headers, _, body = generate_sample_message(
        "spam" if number % 3 == 0 else "ham", number
    ).partition(b"\r\n\r\n")
    return headers + b"\r\nMIME-Version: 1.0\r\n", body


def build_tiny_message(number: int) -> bytes:
    return b"\r\n".join(_build_headers_and_body(number))


def build_html_message(number: int, row_count: int = 400) -> bytes:
    """Return an HTML newsletter, of about 100 KB at the default `row_count`."""
    headers, body = _build_headers_and_body(number)
    lines = body.splitlines()
    style = b"".join(b".c%d { margin: %dpx; color: #333 }\r\n" % (n, n % 9) for n in range(300))
    table = b"".join(
        b'<tr><td class="c%d" style="padding: 8px; font-family: Arial">\r\n'
        b'<a href="https://shop.example/item/%d?from=mail"><img src="https://cdn.example/%d.png">'
        b"</a>\r\n%b &amp; more</td></tr>\r\n" % (n, n, n, lines[n % len(lines)])
        for n in range(row_count)
    )
    page = b"<html><head><style>%b</style></head><body><table>%b</table></body></html>\r\n"
    return headers + b"Content-Type: text/html; charset=utf-8\r\n\r\n" + page % (style, table)


def build_chinese_message(number: int) -> bytes:
    generator = random.Random(number)
    characters = [
        bytes([0xB0 + n // 94, 0xA1 + n % 94]) for n in range(2000)
    ]  # GB2312's first rows.
    text = b"\xa1\xa3\r\n".join(b"".join(generator.choices(characters, k=25)) for _ in range(40))
    mime = b"Content-Type: text/plain; charset=gb2312\r\nContent-Transfer-Encoding: base64\r\n\r\n"
    return _build_headers_and_body(number)[0] + mime + _encode_base64(text)


def build_attachment_message(number: int, megabytes: float = 25) -> bytes:
    headers, body = _build_headers_and_body(number)
    data = _encode_base64(random.Random(number).randbytes(int(megabytes * 730_000)))
    return (
        b'%bContent-Type: multipart/mixed; boundary="cut"\r\n\r\n--cut\r\n'
        b"Content-Type: application/pdf; name=scan.pdf\r\nContent-Transfer-Encoding: base64\r\n\r\n"
        b"%b--cut\r\nContent-Type: text/plain\r\n\r\n%b--cut--\r\n" % (headers, data, body)
    )


def _encode_base64(data: bytes) -> bytes:
    return base64.encodebytes(data).replace(b"\n", b"\r\n")


# Kind -> the builder function, and the message count to time.
MESSAGE_KINDS: dict[str, tuple[Callable[[int], bytes], int]] = {
    "tiny": (build_tiny_message, 2000),
    "large-html": (build_html_message, 400),
    "cjk": (build_chinese_message, 1000),
    "25mb": (build_attachment_message, 12),
}


def write_messages(kind: str, output_directory: Path) -> list[Path]:
    build_message, count = MESSAGE_KINDS[kind]
    files = [output_directory / f"{kind}-{number}.eml" for number in range(count)]
    for number, file in enumerate(files):
        file.write_bytes(build_message(number))
    return files
