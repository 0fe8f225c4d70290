"""The SMTP envelope of a message. Field names are stored as JSON keys in the quarantine."""

import re

from msgspec import Struct, field

from nbmilter.mail.check_results import CheckResults

_QUOTED = r'"(?:\\.|[^"\\])*"'
_ROUTE = r'(?:@[^\s:">]*:)?'  # Ignored, as Postfix does (RFC 5321 appendix C).
_PATH = re.compile(rf'\s*(?:<{_ROUTE}((?:{_QUOTED}|[^">])*)>|{_ROUTE}((?:{_QUOTED}|[^\s"])*\S*))')


class EnvelopeAddress(Struct, frozen=True):
    """The argument of a MAIL or RCPT command: an address and its ESMTP parameters."""

    address: str  # Empty for the null sender.
    as_sent: str  # The text after `FROM:` or `TO:`, including parameters.

    def get_parameter(self, name: str) -> str | None:
        words = (word.partition("=") for word in self._split_parameters()[1])
        return next((value for key, _, value in words if key.upper() == name), None)

    def remove_parameters(self, *names: str) -> EnvelopeAddress:
        """Return a copy without the ESMTP parameters `names`, which are in upper case."""
        path, parameters = self._split_parameters()
        remaining = (word for word in parameters if word.partition("=")[0].upper() not in names)
        return EnvelopeAddress(self.address, " ".join((path, *remaining)))

    def _split_parameters(self) -> tuple[str, list[str]]:
        match = _PATH.match(self.as_sent)
        assert match
        return match[0], self.as_sent[match.end() :].split()

    @classmethod
    def parse(cls, argument: str) -> EnvelopeAddress:
        match = _PATH.match(argument)
        assert match  # The pattern's last alternative matches any string.
        return cls(match[1] or match[2] or "", argument)


class Client(Struct):
    """The SMTP client that sent the message. Unknown fields are empty or 0."""

    address: str = ""
    port: int = 0
    name: str = ""
    helo: str = ""
    login: str = ""


class Envelope(Struct):
    sender: EnvelopeAddress
    recipients: list[EnvelopeAddress] = field(default_factory=list)
    client: Client = field(default_factory=Client)
    queue_id: str = ""
    check_results: CheckResults | None = None  # Set once the content has been received.
