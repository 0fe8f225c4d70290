"""The result of one check. Its field names are the keys of `doctor --json`."""

from typing import Literal, NamedTuple

APPLY_POSTFIX_CONFIG = "Add the lines from `nbmilter postfix-config`, and run `postfix reload`."


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    topic: str
    text: str
    fix: str = ""
