"""Sets keys in the text of a settings file, and keeps its comments and other keys."""

import re
from typing import Any

import yaml

from nbmilter.errors import InvalidInputError


def set_setting(text: str, name: str, value: str) -> str:
    """Return `text` with the key `name`, written as `section.key`, set to the YAML `value`."""
    section, key = name.split(".")
    expected = _load_document(text)
    expected[section] = (expected.get(section) or {}) | {key: _load_document(f"a: {value}")["a"]}
    edited_text = _edit_text(text, section, key, value)
    try:
        if _load_document(edited_text) == expected:
            return edited_text
    except yaml.YAMLError:
        pass
    raise InvalidInputError(
        f"can't edit `{section}:` in the settings, since it is not an indented block. "
        f"Set `{name}` to {value} yourself"
    )


def _load_document(text: str) -> dict[str, Any]:
    return yaml.load(text, yaml.BaseLoader) or {}


def _edit_text(text: str, section: str, key: str, value: str) -> str:
    text = text if text.endswith("\n") or not text else f"{text}\n"
    if not re.search(rf"(?m)^{section}:", text):
        text, count = re.subn(rf"(?m)^#{section}:$", f"{section}:", text, count=1)
        text += "" if count else f"{section}:\n"
    block = re.search(rf"(?m)^{section}:.*\n((?:(?!#?\w).*\n)*)", text)
    assert block
    body = block[1]
    first_key = re.search(r"(?m)^ +(?=\w)", body)
    indent = first_key[0] if first_key else "  "
    line = f"{indent}{key}: {value}\n"
    match = re.search(rf"(?m)^{indent}{key}:.*\n(?:{indent}[ -].*\n)*", body) or re.search(
        rf"(?m)^#{indent}{key}:.*\n", body
    )
    body = body[: match.start()] + line + body[match.end() :] if match else line + body
    return text[: block.start(1)] + body + text[block.end(1) :]
