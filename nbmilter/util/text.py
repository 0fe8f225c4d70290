"""Sanitizing and formatting of text for terminals, logs, headers and the database."""


def sanitize_text(text: str, max_characters: int = 1000) -> str:
    """Truncate `text` to `max_characters`, and replace non-printable characters with spaces."""
    text = text[:max_characters]
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: int) -> str:
    units = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
    return next(format_count(seconds // size, name) for name, size in units if seconds % size == 0)
