"""Detection of inline styles and attributes that hide an element's text."""

import re
from functools import lru_cache

MAX_CACHED_CHARACTERS = 1000

_ZERO = r"0(?>\.0++)?+(?![.\d])"
_WHITE = r"(?:white|#?(?:fff|(?:f[c-f]){3})|rgb\((?:\s*+25[2-5]\s*+,?+){3}\))(?!\w)"

# Prefilters for candidate tags. Each starts with a literal that is fast to search for, and expects
# lowercase input.
HIDING_DECLARATION = re.compile(
    r":(?<=[yerdtp]:)(?:(?<=display:)\s*+none"
    rf"|(?:(?<=opacity:)|(?<=font-size:)|(?<=font:))\s*+(?:{_ZERO}|1p[xt])"
    r"|(?:(?<=left:)|(?<=top:))\s*+-\d{3}"
    r"|(?<=[-;\s\"']color:)\s*+(?<!-color:)transparent"
    r"|(?<=[rd]:)\s*+(#?\w++);\s*+(?:background(?:-color)?|color):\s*+\1\b)",
    re.ASCII,
)
WHITE_TEXT = re.compile(rf"""color(?<![\w-].{{5}})\s*+[:=][\s"']*+{_WHITE}""", re.ASCII)
# Any declaration or attribute that could set a non-white background or a background image.
NON_WHITE_BACKGROUND = re.compile(
    rf"""b(?:ackground(?:-color|-image)?|gcolor)\s*+[:=](?![\s"']*+{_WHITE}\s*+(?:[;"'>}}!]|\w++=|$))""",
    re.ASCII,
)

_STYLE = re.compile(r"""style(?<![\w-].{5})\s*+=\s*+(?:"([^"]*+)|'([^']*+)|(\S++))""")
_FONT_COLOR = re.compile(r"""color(?<![\w-].{5})\s*+=[\s"']*+(#?\w++)""")
_SHORTHANDS = {"font": "font-size", "background": "background-color"}
_IS_ZERO, _IS_WHITE = re.compile(_ZERO).match, re.compile(_WHITE).match
_IS_TINY = re.compile(f"{_ZERO}|1p[xt]").match
_IS_OFF_SCREEN = re.compile(r"-(?:999|\d{4})").match
_SIZE_PROPERTIES = ("height", "max-height", "width", "max-width")
_CLIPPING_TAGS = ("div", "p")  # A table cell or inline element grows to fit its text.


def find_hiding_property(name: str, attributes: str, *, has_white_background: bool) -> str:
    """Return the CSS property by which the tag `name` hides its text, or an empty string."""
    is_cacheable = len(name) + len(attributes) <= MAX_CACHED_CHARACTERS
    evaluate_style = _evaluate_cached_style if is_cacheable else _evaluate_style
    return evaluate_style(name, attributes, has_white_background)


def _evaluate_style(name: str, attributes: str, has_white_background: bool) -> str:
    style = _parse_declarations(attributes)
    if style.get("display") == "none":
        return "display"
    if _IS_ZERO(style.get("opacity", "")):
        return "opacity"
    is_clipped = name in _CLIPPING_TAGS and style.get("overflow") == "hidden"
    if is_clipped and any(_IS_ZERO(style.get(size, "")) for size in _SIZE_PROPERTIES):
        return "" if any(key.startswith(("min-", "padding")) for key in style) else "overflow"
    if style.get("position") in ("absolute", "fixed") and (
        _IS_OFF_SCREEN(style.get("left", "")) or _IS_OFF_SCREEN(style.get("top", ""))
    ):
        return "position"
    if style.get("visibility") == "hidden":
        return "visibility"
    if _IS_TINY(style.get("font-size", "")):
        return "font-size"
    # A link often contains an image, which the text color does not hide.
    return (
        "color"
        if name != "a" and _is_color_invisible(name, attributes, style, has_white_background)
        else ""
    )


# A template repeats its styles, within a message and from one message to the next.
_evaluate_cached_style = lru_cache(maxsize=1024)(_evaluate_style)


def _is_color_invisible(
    name: str, attributes: str, style: dict[str, str], has_white_background: bool
) -> bool:
    color = style.get("color")
    if not color and name == "font" and (match := _FONT_COLOR.search(attributes)):
        color = match[1]
    if not color or "background-image" in style or "text-shadow" in style:
        return False
    if color == "transparent":
        return "background-clip" not in attributes
    return color == style.get("background-color") or bool(has_white_background and _IS_WHITE(color))


def _parse_declarations(attributes: str) -> dict[str, str]:
    """Return the declarations of the style attribute. The last value of a property wins."""
    style = {}
    if match := _STYLE.search(attributes):
        for declaration in match[match.lastindex or 0].split(";"):
            name, _, value = declaration.partition(":")
            name = name.strip()
            style[_SHORTHANDS.get(name, name)] = value.partition("!")[0].strip()
    return style
