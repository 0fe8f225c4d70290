"""The list syntax of Postfix's parameter values. See postconf(5)."""

import re


def split_list(value: str) -> list[str]:
    """Split `value` at commas and whitespace, except inside braces."""
    items, depth, start = [], 0, 0
    for match in re.finditer(r"[{},\s]", value):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth <= 0 and match[0] != "}":
            items.append(value[start : match.start()])
            start = match.end()
    return [item for item in (*items, value[start:]) if item]


def strip_braces(value: str) -> str:
    return value[1:-1].strip() if value.startswith("{") and value.endswith("}") else value
