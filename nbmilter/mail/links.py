"""Link targets: their hosts, the destinations of redirectors, and URLs in plain text."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from urllib.parse import quote, unquote

from nbmilter.mail.domains import normalize_host
from nbmilter.mail.text import decode_base64

MAX_LINKS = 30
MAX_LINK_CHARACTERS = 200
MAX_WRAPPED_LINK_CHARACTERS = 4_000
MAX_REDIRECT_DEPTH = 5

_HOST = re.compile(
    r"(?:(?i:https?|ftp):[/\\]*+|(?:\w++:)?[/\\]{2,}+)(?:[^/?#\\]*@)?(\[[^\]/]*+\]|[^/?#:\\\s,;!()<>|\]]++)"
)
# A case-insensitive prefix is slow to find, so the pattern starts after the scheme.
_URL = re.compile(r"""://(?i:(?<=http://)|(?<=https://))[^\s<>"']++""")
_WWW_HOSTS = {
    prefix: re.compile(rf"""{prefix[:3]}\.(?<![\w./@=-].{{4}})[\w-]++\.\w[^\s<>"']*+""")
    for prefix in ("www.", "WWW.")
}
_TRAILING_PUNCTUATION = ".,;:!?)]}"

_QUERY = r"[^?#]*+\?(?:[^#]*?[&;])??"
# Each alternative ends where the destination starts. Only services that do lead to the URL in their
# parameter are listed: otherwise any site could claim a reputable destination for its links.
_REDIRECTOR = re.compile(
    r"https?://(?:"
    rf"(?:[\w-]++\.)?safelinks\.protection\.(?:outlook\.(?:com|cn)|office365\.us)/{_QUERY}url="
    r"|urldefense(?:\.proofpoint)?\.(?:com|us)/"
    rf"(?:v1/{_QUERY}u=|(?P<proofpoint2>v2/){_QUERY}u=|(?P<proofpoint3>v3/__))"
    r"|(?:www\.)?google\.(?:com|(?:co\.|com\.)?[a-z]{2})/"
    rf"(?:url(?=\?){_QUERY}(?:q|url)=(?=http)|(?P<amp>amp/(?:s/)?))"
    rf"|(?:www\.)?youtube\.com/redirect{_QUERY}q="
    rf"|(?:lm?\.facebook|l\.instagram|l\.messenger)\.com/{_QUERY}u="
    rf"|(?:www\.)?linkedin\.com/(?:redir|safety)/{_QUERY}url="
    rf"|(?:slack-redir\.net|[\w-]++\.trendmicro\.com(?::443)?(?=/wis/))/{_QUERY}url="
    rf"|linkprotect\.cudasvc\.com/{_QUERY}a="
    rf"|clicktime\.symantec\.com/{_QUERY}u="
    r"|[\w-]++\.protection\.sophos\.com/?\?(?:[^#]*?[&;])??(?P<sophos>u=)"
    r"|(?P<path>secure-web\.cisco\.com/[^/]++/|[\w-]++\.r\.[\w-]++\.awstrack\.me/L0/)"
    r")",
    re.IGNORECASE | re.ASCII,
)
_REDIRECTOR_NAME = re.compile(
    "safelinks|urldefense|google|youtube|facebook|instagram|messenger|linkedin|slack-redir"
    "|trendmicro|cudasvc|symantec|sophos|cisco|awstrack"
)
_UNSAFE_CHARACTER = re.compile(r"""[\s\0<>"']""")
_URL_SAFE_DIGITS = str.maketrans("-_", "+/")
_PROOFPOINT_ESCAPES = str.maketrans("-_", "%/")


class Link(NamedTuple):
    target: str
    text: str


@lru_cache(maxsize=1024)  # The sender checks and the features ask for the same targets.
def parse_link_host(target: str) -> str:
    """Return the host of the URL `target` in IDNA form, or an empty string if it has none."""
    match = _HOST.match(target.lstrip())
    if match is None:
        return ""
    host = match[1]
    return normalize_host(unquote(host) if "%" in host else host)


def unwrap_link(target: str) -> str:
    """Return the destination of `target` behind known redirectors, truncated. Fetches nothing."""
    if not _may_redirect(target[: target.find("/", 8)][:MAX_LINK_CHARACTERS]):
        return target[:MAX_LINK_CHARACTERS]
    for _ in range(MAX_REDIRECT_DEPTH):
        match = _REDIRECTOR.match(target, 0, MAX_WRAPPED_LINK_CHARACTERS)
        if match is None or not _HOST.match(destination := _decode_destination(match)):
            break
        target = destination
    return target[:MAX_LINK_CHARACTERS]


def find_text_links(text: str, html_links: Sequence[Link] = ()) -> list[Link]:
    """Return the URLs in `text`, except those that are only the text of one of `html_links`."""
    matches = list(islice(_URL.finditer(text), 2 * MAX_LINKS)) if "://" in text else []
    for prefix, pattern in _WWW_HOSTS.items():
        if prefix in text:
            matches += islice(pattern.finditer(text), MAX_LINKS)
    if not matches:
        return []
    linked_text = " ".join([link.text for link in html_links])
    links = []
    for match in matches:
        url = match[0].rstrip(_TRAILING_PUNCTUATION)
        if linked_text and url[: MAX_LINK_CHARACTERS // 2] in linked_text:
            continue
        if match.re is not _URL:
            scheme = "http://"
        else:
            scheme = "https" if text[match.start() - 1] in "sS" else "http"
        links.append(Link(unwrap_link(scheme + url), ""))
    return links


def quote_unsafe_characters(target: str) -> str:
    """Percent-encode the characters that would end an HTML attribute. Browsers drop line breaks."""
    return _UNSAFE_CHARACTER.sub(
        lambda match: "" if match[0] in "\t\r\n" else quote(match[0]), target.strip()
    )


@lru_cache(maxsize=4096)
def _may_redirect(origin: str) -> bool:
    """Return whether `origin`, a URL's scheme and host, names a service of `_REDIRECTOR`."""
    return _REDIRECTOR_NAME.search(origin.lower()) is not None


def _decode_destination(match: re.Match[str]) -> str:
    remainder = match.string[match.end() : MAX_WRAPPED_LINK_CHARACTERS]
    value = remainder.partition("&")[0].partition("#")[0]
    match match.lastgroup:
        case "proofpoint2":
            destination = unquote(value.translate(_PROOFPOINT_ESCAPES))
        case "proofpoint3":
            destination = remainder.partition("__;")[0]
        case "amp":
            destination = f"https://{unquote(remainder)}"
        case "sophos":
            destination = decode_base64(unquote(value).translate(_URL_SAFE_DIGITS)).decode(
                "latin-1"
            )
        case "path":
            destination = unquote(remainder.partition("/")[0])
        case _:
            destination = unquote(value)
    return quote_unsafe_characters(destination)
