"""Detection of another filter's spam verdict, for comparison in shadow mode."""

from nbmilter.mail.parser import ParsedMessage

_SPAM_VALUE_PREFIXES = {
    "x-spam-flag": "yes",  # SpamAssassin, Amavis
    "x-spam-status": "yes",
    "x-spam": "yes",  # Rspamd
    "x-spamd-result": "default: true",
    "x-bogosity": "spam",  # bogofilter
}


def is_flagged_by_other_filter(message: ParsedMessage) -> bool:
    return any(
        value.strip().lower().startswith(prefix)
        for name, prefix in _SPAM_VALUE_PREFIXES.items()
        for value in message.headers.get(name, ())
    )
