"""IMAP URLs on the command line: `imaps://USER@HOST[:PORT][/FOLDER]`."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from nbmilter.errors import InvalidInputError

_DEFAULT_PORTS = frozendict(imaps=993, imap=143)


class ImapAccount(NamedTuple):
    scheme: str  # "imaps" for implicit TLS, or "imap" for STARTTLS.
    user: str
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return f"{self.scheme}://{self.user}@{host}{port}"


class ImapUrl(NamedTuple):
    account: ImapAccount
    folder_name: str  # Empty for the whole account.

    def __str__(self) -> str:
        return f"{self.account}/{self.folder_name}"


def is_imap_url(argument: str) -> bool:
    return argument.lower().startswith(("imap://", "imaps://"))


def parse_imap_url(argument: str) -> ImapUrl:
    """Parse `argument`. Errors don't repeat it, because it may contain a password."""
    syntax_error = InvalidInputError("invalid IMAP URL, expected imaps://USER@HOST[:PORT][/FOLDER]")
    try:
        parts = urlsplit(argument.replace("?", "%3F"), allow_fragments=False)
        port = parts.port
    except ValueError:
        raise syntax_error from None
    if parts.password is not None:
        raise InvalidInputError(
            "an IMAP URL must not contain a password. Enter it at the prompt, or use "
            "--password-file"
        )
    if not parts.username or not parts.hostname or not unquote(argument).isprintable():
        raise syntax_error
    account = ImapAccount(
        parts.scheme, unquote(parts.username), parts.hostname, port or _DEFAULT_PORTS[parts.scheme]
    )
    folder_name = unquote(parts.path).strip("/")
    return ImapUrl(account, "INBOX" if folder_name.upper() == "INBOX" else folder_name)
