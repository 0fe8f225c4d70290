"""Detection of hidden HTML elements.

An ambiguous element counts as visible, so that malformed nesting cannot suppress visible text.
"""

import re
from bisect import bisect_right
from itertools import accumulate, compress, count, islice
from operator import add

from nbmilter.mail.html.styles import (
    HIDING_DECLARATION,
    NON_WHITE_BACKGROUND,
    WHITE_TEXT,
    find_hiding_property,
)

MAX_DISPLAY_RULES = 200

# Substrings of a descendant tag that may override the hiding property. Layouts commonly set a font
# size of 0 on containers.
_OVERRIDE_INDICATORS = {
    "font-size": ("font", "class="),
    "color": ("color", "background", "class=", "href"),
    "visibility": ("visible",),
}
_HIDDEN_ATTRIBUTE = re.compile(r"""(?>[^"'\s]++|"[^"]*+"|'[^']*+'|\s(?!hidden\b))*+\shidden""")
_HIDDEN = re.compile("hidden")
_DISPLAY = re.compile(r"display:\s*+(none)?")
_CLASS_SELECTOR = re.compile(r"(?:^|,|\*/|<!--)\s*+\.([\w-]++)\s*+(?=,|$)")
_CLASS = re.compile(r"""class=(?:["']([^"']*+)|(\S++))""")
_VOID_TAGS = frozenset({"area", "base", "br", "col", "hr", "img", "input", "link", "meta", "wbr"})
_TEXTLESS_TAGS = _VOID_TAGS | {"script", "style", "title"}
_CLOSED_BY_SIBLING = frozenset({"dd", "dt", "li", "option", "p"})
# Start tags that implicitly close an open element, unless they are in a table nested in it.
_IMPLICIT_CLOSING_TAGS = {
    "td": ("td", "th", "tr"),
    "th": ("td", "th", "tr"),
    "tr": ("tr",),
    "head": ("body",),
}


class VisibilityFilter:
    """Tracks the hidden elements of one document, which may arrive in several chunks."""

    def __init__(self) -> None:
        self.has_hidden_text = False
        self._has_white_background = True  # False once another background may have been set.
        self._hiding_classes: set[str] = set()
        self._visible_classes: set[str] = set()
        self._remaining_rule_count = MAX_DISPLAY_RULES
        self._hiding_tag = ""
        self._hiding_property = ""
        self._open_tag_counts: dict[str, int] = {}  # Open tags by name, from the hiding tag inward.

    def clear_hidden(self, names: list[str], attributes: list[str], texts: list[str]) -> None:
        """Set the items of hidden tags to "" in the three parallel lists, in place."""
        position = (
            self._clear_hidden_element(0, names, attributes, texts) if self._hiding_tag else 0
        )
        for index, has_white_background in self._find_candidate_tags(names, attributes):
            if index >= position and self._enter_hidden_element(
                names[index], attributes[index], has_white_background
            ):
                names[index] = ""
                position = self._clear_hidden_element(index, names, attributes, texts)

    def _find_candidate_tags(
        self, names: list[str], attributes: list[str]
    ) -> list[tuple[int, bool]]:
        """Return the index of each tag that may hide text, and whether its background is white."""
        index = 0
        for _ in range(names.count("style")):
            index = names.index("style", index + 1)
            self._parse_display_rules(attributes[index])
            attributes[index] = ""
        # A template repeats its attributes, so each distinct string is searched once.
        distinct = list(dict.fromkeys(attributes))
        # Convert to ASCII first, because lower() lengthens some Unicode letters and would shift the
        # offsets.
        joined = ">".join(distinct).encode("ascii", "replace").lower().decode()
        matches = list(HIDING_DECLARATION.finditer(joined))
        if "hidden" in joined:  # Faster than the pattern's search, and usually false.
            matches += _HIDDEN.finditer(joined)
        had_white_background, background = self._has_white_background, None
        if had_white_background:
            background = NON_WHITE_BACKGROUND.search(joined)
            self._has_white_background = background is None
            matches += WHITE_TEXT.finditer(
                joined, 0, background.start() if background else len(joined)
            )
        candidates: set[str] = set()
        if self._hiding_classes:
            candidates.update(filter(self._has_hiding_class, distinct))
        if not matches and not candidates:
            return []
        ends = list(map(add, accumulate(map(len, distinct)), count(1)))
        candidates.update([distinct[bisect_right(ends, match.start())] for match in matches])
        white_end = len(names) if had_white_background else 0
        if background:
            white_end = attributes.index(distinct[bisect_right(ends, background.start())])
        indices = compress(count(), map(candidates.__contains__, attributes))
        return [(i, i < white_end) for i in indices if names[i] not in _TEXTLESS_TAGS]

    def _parse_display_rules(self, style: str) -> None:
        """Record the classes hidden by unconditional rules such as `.name {display: none}`."""
        self._has_white_background = self._has_white_background and not NON_WHITE_BACKGROUND.search(
            style.lower()
        )
        if not self._remaining_rule_count or "display:" not in style:
            return
        attributes, _, rules = style.partition(">")
        unconditional_end = 0 if "media" in attributes else len(rules.partition("@media")[0])
        for match in islice(_DISPLAY.finditer(rules), self._remaining_rule_count):
            self._remaining_rule_count -= 1
            before = rules[max(0, match.start() - 300) : match.start()]
            selectors = before.rpartition("{")[0].rpartition("}")[2].rpartition("{")[2]
            if "." not in selectors:
                continue
            if not match[1]:
                self._visible_classes.update(_CLASS_SELECTOR.findall(selectors))
            elif match.start() < unconditional_end:
                self._hiding_classes.update(_CLASS_SELECTOR.findall(selectors))
        self._hiding_classes -= self._visible_classes

    def _enter_hidden_element(self, name: str, attributes: str, has_white_background: bool) -> bool:
        hiding_property = find_hiding_property(
            name, attributes.lower(), has_white_background=has_white_background
        )
        if name[:1].isalpha() and (hiding_property or self._is_marked_hidden(attributes)):
            self._hiding_tag, self._hiding_property, self._open_tag_counts = (
                name,
                hiding_property,
                {name: 1},
            )
        return bool(self._hiding_tag)

    def _is_marked_hidden(self, attributes: str) -> bool:
        lowered = attributes.lower()  # Not used for class names, which are case-sensitive.
        if "display:" in lowered:  # An inline style overrides `hidden` and class rules.
            return False
        if "hidden" in lowered and _HIDDEN_ATTRIBUTE.match(lowered):
            return True
        return self._has_hiding_class(attributes)

    def _has_hiding_class(self, attributes: str) -> bool:
        match = _CLASS.search(attributes) if "class=" in attributes else None
        return bool(
            match and not self._hiding_classes.isdisjoint((match[1] or match[2] or "").split())
        )

    def _clear_hidden_element(
        self, start: int, names: list[str], attributes: list[str], texts: list[str]
    ) -> int:
        for index in range(start, len(names)):
            if self._is_hidden_element_end(names[index], attributes[index]):
                self._hiding_tag = ""
                return index
            if texts[index] and not self.has_hidden_text:
                self.has_hidden_text = not texts[index].isspace()
            texts[index] = ""
            # A font size does not hide a linked image.
            if self._hiding_property != "font-size" or names[index] not in ("a", "/a"):
                names[index] = attributes[index] = ""
        return len(names)

    def _is_hidden_element_end(self, name: str, attributes: str) -> bool:
        if name[:1] == "/":
            name = name[1:]
            self._open_tag_counts[name] = open_count = self._open_tag_counts.get(name, 0) - 1
            return open_count < 0 or (open_count == 0 and name == self._hiding_tag)
        if not name:
            return False
        self._open_tag_counts[name] = self._open_tag_counts.get(name, 0) + 1
        if indicators := _OVERRIDE_INDICATORS.get(self._hiding_property):
            tag = f"{name} {attributes}".lower()
            if any(map(tag.__contains__, indicators)):
                return True
        if name in _IMPLICIT_CLOSING_TAGS.get(self._hiding_tag, ()):
            return not self._open_tag_counts.get("table")
        return self._hiding_tag in _CLOSED_BY_SIBLING and name in (self._hiding_tag, "div", "table")
