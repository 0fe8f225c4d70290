"""Extraction of the visible text, the first tags and the links of an HTML part.

This is one linear pass. A tree builder needs quadratic time and memory for some nestings of tags,
and cannot process a padded document incrementally.
"""

import re
from collections.abc import Iterable, Iterator
from html import unescape
from itertools import compress, count, repeat
from typing import NamedTuple

from nbmilter.mail.html.visibility import VisibilityFilter
from nbmilter.mail.links import (
    MAX_LINK_CHARACTERS,
    MAX_LINKS,
    MAX_WRAPPED_LINK_CHARACTERS,
    Link,
    find_text_links,
    parse_link_host,
    quote_unsafe_characters,
    unwrap_link,
)
from nbmilter.mail.text import collapse_whitespace

MAX_IMAGES = 5
MAX_MARKUP_TAGS = 15
MAX_MARKUP_CHARACTERS = 300
MAX_INCOMPLETE_TAG_CHARACTERS = 4_000

_RAW_TEXT = "|".join(
    rf"(?<=<{name})(?![^\s/>])[^<]*+(?><(?!/{name})[^<]*+)*+"
    for name in ("style", "script", "title")
)
# Group 1 is the tag name, and group 2 the text up to ">", which includes the content of a comment,
# style, script or title. Every alternative also matches at the end of the input, so no range is
# scanned twice.
_MARKUP = re.compile(
    r"<([/a-zA-Z][a-zA-Z0-9:]*+|!(?=--)|[!?][^\s>]*+)"
    rf"((?:(?<![eEtT!])|(?i:(?<=<!)(?>-(?!-!?>)[^-]*+)*+|{_RAW_TEXT})|)[^>]*+)>?+",
    re.ASCII,
)
# Equal to one repetition of the second class. The first, a subset, is matched twice as fast.
_URL_VALUE = r"""\s*+=\s*+["']?\s*+((?:[(-~!#-&]++|[^\s"'])[^\s"']*+)"""
_HREF = re.compile(rf"[hH](?<![\w-].)(?i:ref){_URL_VALUE}")
_ACTION = re.compile(rf"(?<![\w-])(?i:(?:form)?action){_URL_VALUE}")
_SOURCE = re.compile(r"""[sS](?<![\w-].)(?i:rc)\s*+=\s*+["']?\s*+([^\s"']{1,200}+)""")
_TARGET_PATTERNS = {"a": _HREF, "area": _HREF, "form": _ACTION, "button": _ACTION, "input": _ACTION}
_LINK_TAGS = frozenset({*_TARGET_PATTERNS, "/a"})
_LONG_NUMERIC_REFERENCE = re.compile(r"&#0*(\d{1,8})\d*+")
_NON_RENDERED_TAGS = ("!", "script", "style", "title")
_WORD_SEPARATING_TAGS = (
    "address article aside blockquote body br button caption center dd details dir div dl dt "
    "fieldset figcaption figure footer form h1 h2 h3 h4 h5 h6 head header hr html iframe img input "
    "legend li main menu nav ol option p pre section select summary table tbody td textarea tfoot "
    "th thead tr ul"
)
# The separator that replaces a tag. Other tags, including unknown ones, do not split a word.
_TAG_SEPARATORS = {
    slash + name: " " for name in _WORD_SEPARATING_TAGS.split() for slash in ("", "/")
}
_PARAGRAPH_TAGS = frozenset({"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "hr"})
_INLINE_TAGS = frozenset({"button", "img", "input", "option", "select", "td", "th"})


class ParsedHtml(NamedTuple):
    text: str
    markup: str
    links: list[Link]
    has_hidden_text: bool
    image_hosts: list[str]


def parse_html(html: str, limit: int) -> ParsedHtml:
    """Parse `html`, keeping at most `limit` characters of visible text."""
    visibility_filter = VisibilityFilter()
    names, attributes, texts = _tokenize_visible(html, visibility_filter)
    segments = [""] * (2 * len(texts))
    segments[0::2] = map(_TAG_SEPARATORS.get, names, repeat(""))
    segments[1::2] = texts
    tags = []
    for name, tag_attributes in zip(names, attributes, strict=True):
        if name and name not in _NON_RENDERED_TAGS:
            tags.append(f"{name} {tag_attributes}")
            if len(tags) == MAX_MARKUP_TAGS:
                break
    text = collapse_whitespace(_decode_entities("".join(segments)), limit)
    links = _extract_links(names, attributes, segments)
    if len(links) < MAX_LINKS:
        links += find_text_links(text, links)[: MAX_LINKS - len(links)]
    return ParsedHtml(
        text=text,
        markup=collapse_whitespace(" ".join(tags), MAX_MARKUP_CHARACTERS),
        links=links,
        image_hosts=_extract_image_hosts(names, attributes),
        has_hidden_text=visibility_filter.has_hidden_text,
    )


def extract_html_lines(html: str) -> list[str]:
    """Return the visible text of `html` by line, with an empty line between paragraphs."""
    lines: list[list[str]] = [[]]
    has_text = is_preformatted = False
    for name, _, text in zip(*_tokenize_visible(html, VisibilityFilter()), strict=True):
        element = name.removeprefix("/")
        if element in _INLINE_TAGS:
            lines[-1].append(" ")
        elif name in _TAG_SEPARATORS:
            lines += [[] for _ in range((has_text or name == "br") + (element in _PARAGRAPH_TAGS))]
            has_text = False
        if element == "pre":
            is_preformatted = name == "pre"
        text = _decode_entities(text)
        first_line, *later_lines = text.split("\n") if is_preformatted else [text]
        lines[-1].append(first_line)
        lines += ([line] for line in later_lines)
        has_text |= bool(text.strip())
    return ["".join(line) for line in lines]


def condense_html(chunks: Iterable[str], limit: int) -> Iterator[str]:
    """Yield `chunks` without padding, as HTML that parses equally up to `limit` characters."""
    visibility_filter = VisibilityFilter()
    tag_count = link_count = image_count = character_count = 0
    in_link, ends_in_space = False, True
    # Retained white text must stay visible after the tag that set its background is dropped.
    yield "<style>background:gray</style>"
    for chunk in _realign_to_tags(chunks):
        for name, attributes, text in zip(
            *_tokenize_visible(chunk, visibility_filter), strict=True
        ):
            is_link = name in _TARGET_PATTERNS and link_count < MAX_LINKS
            target = _parse_target(name, attributes) if is_link else ""
            ends_link = in_link and name in ("a", "/a")
            is_image = name == "img" and image_count < MAX_IMAGES
            if tag_count < MAX_MARKUP_TAGS and name and name not in _NON_RENDERED_TAGS:
                tag_count += 1
                yield _truncate_tag(name, attributes, target)
            elif target:
                yield f"<{name} {_format_target(name, target)}>"
            elif ends_link:
                yield "</a>"
            elif is_image:
                yield f"<img src={_parse_image_source(attributes)}>"
            else:
                text = _TAG_SEPARATORS.get(name, "") + text
            link_count += bool(target)
            image_count += is_image
            in_link = (bool(target) and name == "a") or (in_link and not ends_link)
            if character_count < limit and text and not (ends_in_space and text.isspace()):
                # The dots preserve leading and trailing spaces, which separate words.
                text = collapse_whitespace(f".{_decode_entities(text)}.", limit + 3)[1:-1]
                if text := text.lstrip() if ends_in_space else text:
                    ends_in_space = text.endswith(" ")
                    character_count += len(text)
                    yield text.replace("&", "&amp;").replace("<", "&lt;")
        if character_count >= limit:
            break
    if visibility_filter.has_hidden_text:
        yield "<p hidden>."


def _tokenize_visible(
    html: str, visibility_filter: VisibilityFilter
) -> tuple[list[str], list[str], list[str]]:
    """Return parallel lists of tag names, attributes and following text. Tag 0 is empty."""
    tokens = ["", "", *_MARKUP.split(html)]
    names = " ".join(tokens[0::3]).lower().split(" ")
    attributes, texts = tokens[1::3], tokens[2::3]
    visibility_filter.clear_hidden(names, attributes, texts)
    return names, attributes, texts


def _truncate_tag(name: str, attributes: str, target: str) -> str:
    truncated = collapse_whitespace(attributes[: 10 * MAX_MARKUP_CHARACTERS], MAX_MARKUP_CHARACTERS)
    if target and target != _parse_target(name, truncated):
        truncated = f"{_TARGET_PATTERNS[name].sub('', truncated)} {_format_target(name, target)}"
    elif (
        name == "img"
        and (source := _parse_image_source(attributes))
        and not _SOURCE.search(truncated)
    ):
        truncated = f"{truncated} src={source}"
    return f"<{name[:40]} {truncated}>"


def _realign_to_tags(chunks: Iterable[str]) -> Iterator[str]:
    """Move a tag that spans chunks into the later chunk, dropping the middle of a long one."""
    incomplete = ""
    for chunk in chunks:
        chunk, incomplete = incomplete + chunk, ""
        # Only an unterminated tag consumes the appended character.
        for match in _MARKUP.finditer(chunk + "x"):
            if match.end() > len(chunk):
                chunk, incomplete = chunk[: match.start()], chunk[match.start() :]
        if len(incomplete) > MAX_INCOMPLETE_TAG_CHARACTERS:
            half = MAX_INCOMPLETE_TAG_CHARACTERS // 2
            incomplete = f"{incomplete[:half]} {incomplete[-half:]}"
        yield chunk
    yield incomplete


def _extract_links(names: list[str], attributes: list[str], segments: list[str]) -> list[Link]:
    indices = list(compress(count(), map(_LINK_TAGS.__contains__, names)))
    links: list[Link] = []
    for start, end in zip(indices, [*indices[1:], len(names)], strict=False):
        name = names[start]
        if name != "/a" and (target := _parse_target(name, attributes[start])):
            text = "".join(segments[2 * start : 2 * end]) if name == "a" else ""
            links.append(
                Link(target, collapse_whitespace(_decode_entities(text), MAX_LINK_CHARACTERS))
            )
            if len(links) == MAX_LINKS:
                break
    return links


def _extract_image_hosts(names: list[str], attributes: list[str]) -> list[str]:
    """Return the hosts of the remote images among the first `MAX_IMAGES`."""
    hosts = []
    index = 0
    for _ in range(min(names.count("img"), MAX_IMAGES)):
        index = names.index("img", index + 1)
        if host := parse_link_host(_decode_entities(_parse_image_source(attributes[index]))):
            hosts.append(host)
    return hosts


def _parse_image_source(attributes: str) -> str:
    match = _SOURCE.search(attributes)
    return match[1].partition("?")[0] if match else ""


def _parse_target(name: str, attributes: str) -> str:
    match = _TARGET_PATTERNS[name].search(attributes)
    if match is None:
        return ""
    target = match[1][:MAX_WRAPPED_LINK_CHARACTERS]
    if "&" in target:
        # The query string is not unescaped: "&copy=1" is a parameter, not an entity.
        path, separator, query = target.partition("?")
        target = quote_unsafe_characters(_decode_entities(path)) + separator + query
    return unwrap_link(target)


def _format_target(name: str, target: str) -> str:
    """Return the attribute from which `_parse_target` reads `target`."""
    path, separator, query = target.partition("?")
    path = path.replace("&", "&amp;")
    return f"{'href' if _TARGET_PATTERNS[name] is _HREF else 'action'}={path}{separator}{query}"


def _decode_entities(text: str) -> str:
    if "&" not in text:
        return text
    text = text.replace("&nbsp;", " ")  # The most common entity; `unescape` is slow.
    try:
        return unescape(text)
    except ValueError:  # A numeric reference exceeds the digit limit of int().
        return unescape(_LONG_NUMERIC_REFERENCE.sub(r"&#\1", text))
