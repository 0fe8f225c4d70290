"""Loads a settings file. Each error names the file, the line and the cause.

The type of each key determines how its text is parsed, so YAML's implicit typing (`no` is false,
`10:25` is a number in base 60) never applies.
"""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import yaml
from msgspec import inspect as types

from nbmilter.config.root import Settings
from nbmilter.config.values import KeyConflictError
from nbmilter.errors import InvalidInputError
from nbmilter.util.text import sanitize_text

DEFAULT_PATH = Path("/etc/nbmilter/nbmilter.yaml")
_NULL_TAG = "tag:yaml.org,2002:null"
_DISABLED_VALUES = ("off", "no", "none", "false")
# YAML reads both as ordinary text: such a space can't indent, and such quotes join the value.
_NON_ASCII_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000]"
_CURLY_QUOTED = r"[\u2018\u201a\u201c\u201e].*[\u2018\u2019\u201c\u201d]"


class SettingsError(InvalidInputError):
    """A settings file is unreadable or invalid."""


def find_settings_file(explicit_path: Path | None) -> Path | None:
    """Return `explicit_path`, else $NBMILTER_CONFIG, else DEFAULT_PATH if it exists."""
    if path := explicit_path or os.environ.get("NBMILTER_CONFIG"):
        return Path(path).absolute()
    return DEFAULT_PATH if os.path.lexists(DEFAULT_PATH) else None


def load_settings(path: Path | None) -> Settings:
    if path is None:
        return Settings()
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    try:
        return parse_settings(path, content)
    except SettingsError as error:
        raise SettingsError(
            "\n".join((str(error), *_report_non_ascii_space(path, content)))
        ) from None


def _report_non_ascii_space(path: Path, content: bytes) -> Iterable[str]:
    """Yield an error for the first non-ASCII space, for which YAML may report another line."""
    for line_number, line in enumerate(content.splitlines(), 1):
        if match := re.search(_NON_ASCII_SPACE, line.partition(b"#")[0].decode(errors="replace")):
            yield f"{path}:{line_number}: {unicodedata.name(match[0])} is not whitespace in YAML"
            return


def parse_settings(path: Path, content: bytes) -> Settings:
    try:
        document = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.context, error.problem)))
        raise SettingsError(f"{path}:{line}: {cause}") from None
    except RecursionError:
        raise SettingsError(f"{path}: this is nested too deeply to be a settings file") from None
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"{path}: this is not UTF-8 text ({cause})") from None
    if document is None:
        return Settings()
    settings: Settings = _NodeReader(path).read_value(document, types.type_info(Settings), "")
    return settings


class _NodeReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keys: dict[str, yaml.Node] = {}

    def raise_error(self, node: yaml.Node, name: str, cause: str) -> NoReturn:
        location = f"{self.path}:{node.start_mark.line + 1}"
        raise SettingsError(sanitize_text(": ".join(filter(None, (location, name, cause)))))

    def read_value(self, node: yaml.Node, value_type: types.Type, name: str) -> Any:
        match value_type:
            case types.Metadata():
                return self.read_value(node, value_type.type, name)
            case types.UnionType():
                (inner_type,) = (t for t in value_type.types if not isinstance(t, types.NoneType))
                # An empty listener section still enables that listener.
                is_bare_section = isinstance(inner_type, types.StructType) and node.value == ""
                if isinstance(inner_type, types.FloatType) and node.value == "":
                    self.raise_error(
                        node, name, "write a number, or null to disable this threshold"
                    )
                is_disabled = (
                    isinstance(inner_type, types.FloatType)
                    and str(node.value).lower() in _DISABLED_VALUES
                )
                if is_disabled or (node.tag == _NULL_TAG and not is_bare_section):
                    return None
                return self.read_value(node, inner_type, name)
            case types.StructType():
                return self.read_section(node, value_type, name)
            case types.DictType():
                return {
                    self.read_value(key, value_type.key_type, name): self.read_value(
                        value, value_type.value_type, key_path
                    )
                    for key_path, key, value in self.iter_entries(node, name, ignore_case=True)
                }
            case types.VarTupleType():
                single_item = [] if node.tag == _NULL_TAG else [node]
                items = node.value if isinstance(node, yaml.SequenceNode) else single_item
                return tuple(self.read_value(item, value_type.item_type, name) for item in items)
        if not isinstance(node, yaml.ScalarNode):
            self.raise_error(node, name, "write a single value here, in quotes if it has brackets")
        if node.tag == _NULL_TAG:
            self.raise_error(node, name, "this needs a value. Leave the key out for its default")
        if re.fullmatch(_CURLY_QUOTED, node.value):
            self.raise_error(node, name, "these quotes are curly. Use straight ones")
        try:
            return self.parse_scalar(node.value.strip(), value_type)
        except ValueError as error:
            self.raise_error(node, name, f"{node.value!r} is not valid: {error}")

    def iter_entries(
        self, node: yaml.Node, name: str, *, ignore_case: bool = False
    ) -> Iterable[tuple[str, yaml.Node, yaml.Node]]:
        if node.tag == _NULL_TAG:
            return
        if not isinstance(node, yaml.MappingNode):
            self.raise_error(
                node, name, "expected `key: value` lines, with a space after each colon"
            )
        seen_names: set[str] = set()
        for key, value in node.value:
            text = str(key.value).lower() if ignore_case else str(key.value)
            key_path = f"{name}.{text}".lstrip(".")
            if key_path in seen_names:
                first_line = self.keys[key_path].start_mark.line + 1
                self.raise_error(key, key_path, f"this key is already set on line {first_line}")
            seen_names.add(key_path)
            self.keys[key_path] = key
            yield key_path, key, value

    def read_section(self, node: yaml.Node, value_type: types.StructType, name: str) -> Any:
        fields = {field.name: field.type for field in value_type.fields}
        values = {}
        if isinstance(node, yaml.ScalarNode) and hasattr(value_type.cls, "infer_key"):
            bare_key = value_type.cls.infer_key(node.value)
            values[bare_key] = self.read_value(node, fields[bare_key], name)
        for key_path, key, value in () if values else self.iter_entries(node, name):
            if (text := str(key.value)) not in fields:
                self.raise_error(key, key_path, f"unknown key: expected one of {', '.join(fields)}")
            values[text] = self.read_value(value, fields[text], key_path)
        try:
            return value_type.cls(**values)
        except KeyConflictError as conflict:
            key_path = f"{name}.{conflict.key}".lstrip(".")
            # The items of a list share key paths, so the key may be that of an earlier item.
            nodes = node, self.keys.get(key_path, node)
            location = max(nodes, key=lambda each: each.start_mark.index)
            self.raise_error(location, key_path, str(conflict))

    def parse_scalar(self, text: str, value_type: types.Type) -> Any:
        match value_type:
            case types.CustomType() if value_type.cls is Path:
                return self.path.absolute().parent / _expand_path(text)
            case types.CustomType():
                return value_type.cls(text)
            case types.LiteralType():
                choices = {str(choice): choice for choice in value_type.values}
                if text not in choices:
                    raise ValueError(f"choose from {', '.join(choices)}")
                return choices[text]
            case types.BoolType():
                if text.lower() not in yaml.SafeLoader.bool_values:
                    raise ValueError("write true or false")
                return yaml.SafeLoader.bool_values[text.lower()]
            case types.IntType():
                if not text.isdecimal() or int(text) < (value_type.ge or 0):
                    raise ValueError(
                        f"write a whole number from {value_type.ge or 0}, with digits only"
                    )
                return int(text)
            case types.FloatType():
                return _parse_score(text, value_type)
        return text


def _expand_path(path: str) -> Path:
    if not path or "\0" in path:
        raise ValueError("write the path of a file or directory")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError("this host has no such user") from None


def _parse_score(text: str, bounds: types.FloatType) -> float:
    assert bounds.gt is not None and bounds.le is not None
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text) or not bounds.gt < float(text) <= bounds.le:
        raise ValueError(
            f"write a number such as 5.0, above {bounds.gt} and at most {bounds.le}, or null"
        )
    return float(text)
