"""Letters that imitate those of another script, by the data of Unicode TS 39."""

import re
import string
import unicodedata
from functools import cache
lazy from importlib.resources import files

import msgspec

# Greek, Cyrillic, Armenian, Cherokee, Coptic and Lisu.
_FOREIGN = "\u0370-\u0481\u048a-\u0556\u0561-\u0586\u13a0-\u13fd\u2c80-\u2ce4\ua4d0-\ua4f7"
# Small capitals, and the phonetic forms of "a" and "g".
_STYLED = (
    "\u0251\u0261\u0262\u026a\u0274\u0280\u028f\u0299\u029c\u029f\u1d00-\u1d22\ua730\ua731\ua7af"
)
_FOREIGN_LETTER = re.compile(f"[{_FOREIGN}]")
_STYLED_LETTER = re.compile(f"[{_STYLED}]")
_RARE_LETTER = re.compile(f"[{_STYLED}\u13a0-\u13fd\u2c80-\u2ce4\ua4d0-\ua4f7]")
_ASCII_LETTER = re.compile("[A-Za-z]")
_WORD = re.compile(r"[^\W\d_]{2,}+")
# Units and scientific names, such as a micro prefix or an abbreviation with a Greek suffix.
_SCIENTIFIC_TERM = re.compile(
    "(?!.*[\u03bf\u039f])(?:[\u0391-\u03c9](?:[a-zA-Z]{1,3}|[A-Z]++)"
    "|(?:[a-zA-Z]{1,2}|[A-Z]++)[\u0391-\u03c9])"
)
_MATHEMATICAL_OR_SPLIT = re.compile("[\U0001d400-\U0001d7ff]|[a-zA-Z][\u200b\u2060][a-zA-Z]")
_SMALL_CAPITAL_NAME = re.compile(r"LATIN LETTER SMALL CAPITAL ([A-Z])")
# Common substitutes that the Unicode data does not map to these letters.
_EXTRA_LOOKALIKES = str.maketrans("\u043f\u03b7\u03bc\u0493\u044c\u03c9\u04cf", "nnufbwl")
_TO_CYRILLIC = str.maketrans(
    "aceikopxyABCEHIKMOPTXY",
    "\u0430\u0441\u0435\u0456\u043a\u043e\u0440\u0445\u0443\u0410\u0412\u0421\u0415\u041d\u0406"
    "\u041a\u041c\u041e\u0420\u0422\u0425\u0423",
)
_TO_GREEK = str.maketrans(
    "aikopuvABEHIKMNOPTXYZ",
    "\u03b1\u03b9\u03ba\u03bf\u03c1\u03c5\u03bd\u0391\u0392\u0395\u0397\u0399\u039a\u039c\u039d"
    "\u039f\u03a1\u03a4\u03a7\u03a5\u0396",
)
_ASCII_SKELETON = str.maketrans({"0": "o", "1": "l", "i": "l", "m": "rn", "w": "vv"})

# The class of a character by its first UTF-8 byte: "a" for an ASCII letter, "f" for Greek, Cyrillic
# or Armenian, and "r" for a block that has letters of `_RARE_LETTER`.
_LEAD_BYTE_CLASSES = bytes(
    ord(
        "a"
        if chr(byte) in string.ascii_letters
        else "f"
        if 0xCE <= byte <= 0xD6
        else "r"
        if byte in b"\xc9\xca\xe1\xea\xb2\xb3"
        else " "
    )
    for byte in range(256)
)
# B2 and B3 are kept, since they identify Coptic among the punctuation that also starts with E2.
_CONTINUATION_BYTES = bytes(byte for byte in range(0x80, 0xC0) if byte not in b"\xb2\xb3")


class _Homoglyph(msgspec.Struct, gc=False):
    text: str = msgspec.field(name="c")


def fold_confusables(text: str) -> str:
    """Rewrite each mixed-script word of `text` in one script, and small capitals as ASCII.

    A word in a single script is unchanged.
    """
    if text.isascii():
        return text
    encoded = text.encode(errors="replace")
    classes = encoded.translate(_LEAD_BYTE_CLASSES, _CONTINUATION_BYTES)
    is_mixed = b"f" in classes and (b"af" in classes or b"fa" in classes or b"ra" in classes)
    if not (is_mixed or (b"r" in classes and _RARE_LETTER.search(text))):
        return text
    prefers_latin = classes.count(b"a") >= classes.count(b"f")
    return _WORD.sub(lambda word: _fold_word(word[0], prefers_latin), text)


def has_disguised_letters(text: str) -> bool:
    """Return whether `text` has mixed-script words, styled letters, or invisibly split words."""
    return not text.isascii() and (
        fold_confusables(text) != text or _MATHEMATICAL_OR_SPLIT.search(text) is not None
    )


def compute_skeleton(text: str) -> str:
    """Return a key that is equal for strings that look alike. It ignores case and accents.

    Pass a host name through `domains.decode_host` first.
    """
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text).translate(_load_latin_lookalikes())
        text = "".join(
            letter for letter in decomposed if unicodedata.category(letter) not in ("Mn", "Cf")
        )
    return text.lower().translate(_ASCII_SKELETON)


def _fold_word(word: str, prefers_latin: bool) -> str:
    if word.isascii():
        return word
    if _STYLED_LETTER.search(word):
        return word.translate(_load_latin_lookalikes())
    foreign_letter = _FOREIGN_LETTER.search(word)
    if not foreign_letter or not _ASCII_LETTER.search(word) or _SCIENTIFIC_TERM.fullmatch(word):
        return word
    lookalikes = _load_latin_lookalikes()
    latin = _FOREIGN_LETTER.sub(lambda letter: letter[0].translate(lookalikes), word)
    foreign = word.translate(_TO_GREEK if foreign_letter[0] < "\u0400" else _TO_CYRILLIC)
    is_latin = not _FOREIGN_LETTER.search(latin)
    is_foreign = foreign_letter[0] < "\u0530" and not _ASCII_LETTER.search(foreign)
    if is_latin and (prefers_latin or not is_foreign):
        return latin
    # A word that fits neither script is a compound, such as a brand with a Russian ending.
    return foreign if is_foreign else word


@cache
def _load_latin_lookalikes() -> dict[int, str]:
    """Return a `str.translate` table from non-ASCII letters to the ASCII letters they resemble."""
    table = {}
    # The library's own module would keep all of its data, several megabytes, in memory.
    data = files("confusable_homoglyphs").joinpath("confusables.json").read_bytes()
    for letter, homoglyphs in msgspec.json.decode(data, type=dict[str, list[_Homoglyph]]).items():
        if len(letter) == 1 and not letter.isascii() and letter.isalpha():
            for homoglyph in homoglyphs:
                if _ASCII_LETTER.fullmatch(target := homoglyph.text):
                    # The data gives "l" as the prototype of "I".
                    table[ord(letter)] = "I" if target == "l" and letter.isupper() else target
    for code in (*range(0x250, 0x2B0), *range(0x1D00, 0x1D23), *range(0xA730, 0xA7B0)):
        if match := _SMALL_CAPITAL_NAME.fullmatch(unicodedata.name(chr(code), "")):
            table[code] = match[1].lower()
    for code, target in list(table.items()):
        # Many lowercase Cyrillic and Greek letters look like small capitals.
        if code < 0x530 and len(lowercase := chr(code).lower()) == 1:
            table.setdefault(ord(lowercase), target.lower())
    return table | {code: chr(target) for code, target in _EXTRA_LOOKALIKES.items()}
