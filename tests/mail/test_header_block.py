import pytest

from nbmilter.mail.header_block import find_header_end


@pytest.mark.parametrize(
    ("headers", "blank_line", "body"),
    [
        (b"A: b\n", b"\n", b"body\n\nmore"),
        (b"A: b\r\n", b"\r\n", b"body\n\nmore"),
        (b"A: b\r\n", b"\n", b""),
        (b"A: b\n \n c\n", b"\r\n", b"body"),
        (b"", b"\r\n", b"A: b\r\n\r\n"),
        (b"A: b\n", b"", b""),
        (b"", b"", b""),
    ],
)
@pytest.mark.parametrize("prefix", [b"", b"previous\n\nFrom a\n"])
def test_header_block_ends_at_first_blank_line(prefix, headers, blank_line, body):
    offset = len(prefix + headers)

    header_end = find_header_end(prefix + headers + blank_line + body, len(prefix))

    assert header_end == (offset, offset + len(blank_line))


def test_search_range_is_respected():
    assert find_header_end(b"A: b\nC: d\n\nbody", 0, 7) == (7, 7)
    assert find_header_end(b"A: b\nC: d\n\nbody", 4) == (10, 11)
