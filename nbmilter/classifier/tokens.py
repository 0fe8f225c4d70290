"""Vectorized tokenization and token hashing."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.mail.confusables import fold_confusables

MAX_BYTES = 1 << 16

# Scripts without spaces between words (Thai, Lao, Chinese, Japanese, Korean), symbols and emoji.
_SINGLE_CHARACTER_TOKEN = re.compile(
    "([\xa1-\xbf\u0e00-\u0eff\u2010-\u2bff\u2e80-\ud7af\uf900-\ufaff\U0001f000-\U0003ffff])"
)
UNSPACED_LETTER_CLASS = "[\u0e00-\u0eff\u2e80-\ud7af]"
_UNSPACED_LETTER = re.compile(UNSPACED_LETTER_CLASS)
_LETTER, _PUNCTUATION = 1, 2
_ONE_LETTER = np.uint8(_LETTER)
_BYTE_CLASSES = bytes(
    _LETTER if byte > 127 or chr(byte).isalnum() else _PUNCTUATION if 32 < byte < 127 else 0
    for byte in range(256)
)
_BASE = 0x01000193
_POWERS = np.full(MAX_BYTES, _BASE, np.uint32).cumprod(dtype=np.uint32)
_INVERSE_POWERS = np.full(MAX_BYTES, pow(_BASE, -1, 1 << 32), np.uint32).cumprod(dtype=np.uint32)


class Tokens(NamedTuple):
    """Runs of letters and digits, and single punctuation marks."""

    before: NDArray[np.intp]  # The offset of the byte before each token.
    last: NDArray[np.intp]  # The offset of its last byte.
    hashes: NDArray[np.uint32]
    classes: NDArray[np.uint8]  # 1 for letters and digits, 2 for a mark.


def normalize_text(text: str) -> bytes:
    """Return the text as UTF-8, with case, styled letters and confusable letters folded."""
    normalized = fold_confusables(
        unicodedata.normalize("NFKC", text)[: 2 * len(text) + 16]
    ).casefold()
    # Pairs of adjacent tokens then give these scripts their character pairs.
    return " ".join(filter(None, _SINGLE_CHARACTER_TOKEN.split(normalized))).encode(
        errors="replace"
    )


def is_unspaced_script(text: str) -> bool:
    """Return whether over a quarter of `text` is in scripts in which each character is a token."""
    return 4 * len(_UNSPACED_LETTER.findall(text)) > len(text)


def tokenize(normalized: bytes) -> Tokens:
    """Find the tokens of at most `MAX_BYTES` of text that starts and ends with a space."""
    classes = np.frombuffer(normalized.translate(_BYTE_CLASSES), np.uint8)
    left, right = classes[:-1], classes[1:]
    joined = left & right
    joined &= _ONE_LETTER
    before = (right > joined).nonzero()[0]
    last = (left > joined).nonzero()[0]
    # A polynomial hash of any substring is a difference of running sums, shifted back to offset 0.
    sums = np.frombuffer(normalized, np.uint8) * _POWERS[: len(normalized)]
    np.add.accumulate(sums, out=sums)
    hashes = sums.take(last)
    hashes -= sums.take(before)
    hashes *= _INVERSE_POWERS.take(before)
    return Tokens(before, last, hashes, classes.take(last))
