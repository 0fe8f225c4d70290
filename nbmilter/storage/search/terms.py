"""Search terms of stored rows, and parsing of search queries.

A row stores its terms in one space-delimited column, so that both databases match the same rows.
A term is a word, or a tagged name such as `to_sales_example_org`. Words have no underscore, so
a subject cannot forge a tagged name.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from nbmilter.errors import InvalidInputError
from nbmilter.util.text import sanitize_text

MAX_SEARCH_CHARACTERS = 1000
_MAX_TERM_CHARACTERS = 250  # PostgreSQL rejects an index entry above 2,712 bytes.

# Thai, Lao, kana, Han and Hangul: each character is a term, because spaces do not delimit words.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = re.compile(rf"[^\W_{_UNSPACED_SCRIPTS}]{{1,{_MAX_TERM_CHARACTERS}}}|[^\W_]")
_WORD_SPLITTER = re.compile("[\xad\u034f\u180e\u200b-\u200f\u2060-\u2064\ufeff]")
_ACCENT = re.compile("[\u0300-\u036f]")
# Letters that Unicode does not decompose into a base letter and an accent.
_LETTER_FOLDING = str.maketrans(
    dict(zip("łøđðħŧıæœþ", ("l", "o", "d", "d", "h", "t", "i", "ae", "oe", "th"), strict=True))
)
_MAX_DOMAIN_LABELS = 8
_IPV4 = r"\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}"
_IPV6 = r"(?=.*::|(?:.*:){7})[0-9a-fA-F:.]{3,45}"
_NAME = re.compile(rf"[^@]+@.+|{_IPV4}|{_IPV6}")
_QUERY_TOKEN = re.compile(r'(?:(from|to):\s*)?(?:"([^"]*)"(?!@)|(\S+))', re.IGNORECASE)
_NAME_DELIMITERS = "<>()[]\"',;.!?"


def _build_translation_table(punctuation: bytes) -> bytes:
    characters = (bytes([code]) for code in range(256))
    return b"".join(
        c.lower() if c.isalnum() or not c.isascii() else punctuation for c in characters
    )


_WORD_TRANSLATION, _NAME_TRANSLATION = (
    _build_translation_table(b" "),
    _build_translation_table(b"_"),
)


def normalize_words(text: str) -> str:
    """Return the words of `text`, space-separated, case-folded and without accents."""
    if text.isascii():
        return b" ".join(text.encode().translate(_WORD_TRANSLATION).split()).decode()
    unaccented = _ACCENT.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return " ".join(
        _WORD.findall(unicodedata.normalize("NFC", unaccented).translate(_LETTER_FOLDING))
    )


def sanitize_searchable_text(text: str, max_characters: int = 1000) -> str:
    """Like `sanitize_text`, but a soft hyphen or zero-width character does not split a word."""
    if not text.isascii():
        text = _WORD_SPLITTER.sub("", text)
    return sanitize_text(text, max_characters)


def build_tagged_term(tag: str, name: str) -> str:
    stripped = name.strip(_NAME_DELIMITERS)[:_MAX_TERM_CHARACTERS].lower()
    return f"{tag}_{stripped.encode(errors='replace').translate(_NAME_TRANSLATION).decode()}"


@lru_cache(maxsize=2048)  # Local recipient addresses repeat often.
def _build_address_terms(tag: str, address: str) -> str:
    """Return terms for `address`, its form without +extension, its user and its parent domains."""
    local_part, _, domain = address.rpartition("@")
    user, labels = local_part.partition("+")[0], domain.split(".")[-_MAX_DOMAIN_LABELS:]
    names = [address, f"{user}@{domain}", f"{user}@", domain]
    names += (".".join(labels[index:]) for index in range(len(labels) - 1))
    return " ".join([build_tagged_term(tag, name) for name in dict.fromkeys(names)])


def build_search_terms(
    *,
    senders: Iterable[str],
    recipients: Iterable[str],
    subject: str,
    message_id: str,
    client: str,
    other_text: str,
    sender_name: str = "",
) -> str:
    """Return the terms of a message, with a space at each end."""
    name_words = normalize_words(sender_name)
    names = [f"from_{word}" for word in name_words.split()]
    texts = [subject, other_text, name_words]
    for tag, addresses in (("from", senders), ("to", recipients)):
        for address in addresses:
            texts.append(address)
            names.append(_build_address_terms(tag, address))
    if message_id:
        names.append(build_tagged_term("id", message_id))
        if "@" not in message_id:
            texts.append(message_id)
    if client:
        names.append(build_tagged_term("has", client))
    if "@" in subject or subject.count(".") > 2 or subject.count(":") > 1:
        names += (build_tagged_term("has", token) for token in subject.split() if _is_name(token))
    return f" {normalize_words(' '.join(texts))} {' '.join(names)} "


@dataclass
class SearchQuery:
    """A row matches if it has a term of every group, and every phrase."""

    groups: list[tuple[str, ...]] = field(default_factory=list)
    phrases: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> SearchQuery:
        """Parse words, "phrases", addresses, ids, and `from:` or `to:` an address or a name."""
        if len(text) > MAX_SEARCH_CHARACTERS:
            raise InvalidInputError(
                f"a search has at most {MAX_SEARCH_CHARACTERS:,} characters, got {len(text):,}"
            )
        query = cls()
        for tag, phrase, token in _QUERY_TOKEN.findall(sanitize_searchable_text(text)):
            if tag:
                query._require_role(tag.lower(), phrase or token, is_quoted=bool(phrase))
            elif _is_name(token):
                query.require_any(
                    *(build_tagged_term(tag, token) for tag in ("from", "to", "id", "has"))
                )
            elif words := normalize_words(phrase or token):
                query.groups += ((word,) for word in words.split())
                if " " in words:
                    query.phrases.append(words)
        if text.strip() and not query.groups:
            raise InvalidInputError("a search needs at least one letter or digit")
        return query

    def require_any(self, *terms: str) -> None:
        self.groups.append(terms)

    def _require_role(self, tag: str, value: str, *, is_quoted: bool) -> None:
        """Require the address, domain, local part or display name `value` in the role `tag`."""
        term = build_tagged_term(tag, value.removeprefix("@"))
        words = normalize_words(value).split()
        if "@" in value or not words or ("." in value and not (is_quoted and " " in value)):
            self.require_any(term)
            return
        for word in words:
            self.require_any(term, f"{term}_", f"{tag}_{word}")


def _is_name(token: str) -> bool:
    return _NAME.fullmatch(token.strip(_NAME_DELIMITERS)) is not None
