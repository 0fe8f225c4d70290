"""Jinja environments, and the filters that format times, sizes and scores."""

import time
from datetime import date

lazy from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from nbmilter.util.text import format_count, format_duration, sanitize_text


def create_template_environment(package_name: str) -> Environment:
    """Return an environment for the `templates` directory of `package_name`."""
    environment = Environment(
        loader=PackageLoader(package_name),
        autoescape=select_autoescape(),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        format_count=format_count,
        format_duration=format_duration,
        format_number="{:,}".format,
        format_percent=_format_percent,
        format_score="{:.1f}".format,
        format_sentence=format_sentence,
        format_short_time=_format_short_time,
        format_size=_format_size,
        format_time=_format_time,
        sanitize_text=sanitize_text,
    )
    return environment


def format_sentence(text: str) -> str:
    """Return `text` with an initial capital and one final period."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _format_time(timestamp: float, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return time.strftime(pattern, time.localtime(timestamp))


def _format_short_time(timestamp: float) -> str:
    day, today = date.fromtimestamp(timestamp), date.today()
    if day == today:
        return _format_time(timestamp, "%H:%M")
    pattern = "%b %H:%M" if (today - day).days < 300 else "%b %Y"
    return f"{day.day} {_format_time(timestamp, pattern)}"


def _format_percent(numerator: float, denominator: float = 1) -> str:
    percent = 100 * numerator / denominator if denominator else 0
    if 0 < percent < 0.01:
        return "< 0.01%"
    return f"{percent:.2f}%" if 0 < percent < 1 or 99 < percent < 100 else f"{percent:.1f}%"


def _format_size(byte_count: int) -> str:
    for unit, factor in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f}".removesuffix(".0") + f" {unit}"
    return format_count(byte_count, "byte")
