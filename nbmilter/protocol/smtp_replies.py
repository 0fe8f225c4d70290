"""SMTP replies. An internal error is always a 4xx, and its reply reveals no details."""

from msgspec import Struct


class Reply(Struct, frozen=True):
    code: int
    wire: bytes  # All lines of the reply, without the final CRLF.

    @classmethod
    def parse(cls, text: str) -> Reply:
        return cls(int(text[:3]), text.encode())

    @property
    def ok(self) -> bool:
        return 200 <= self.code < 300

    @property
    def queue_id(self) -> str:
        """The Postfix queue ID in the reply text, or "" if there is none."""
        _, separator, queue_id = self.wire.rpartition(b" queued as ")
        return queue_id.decode(errors="replace") if separator else ""

    def __str__(self) -> str:
        return " ".join(self.wire.decode(errors="replace").split())


OK = Reply.parse("250 2.0.0 Ok")
SENDER_OK = Reply.parse("250 2.1.0 Ok")
# Quarantined mail gets an ordinary reply, so that a spammer can't test messages against the filter.
ACCEPTED = Reply.parse("250 2.0.0 Ok: accepted")
BYE = Reply.parse("221 2.0.0 Bye")
SHUTTING_DOWN = Reply.parse("421 4.3.2 Shutting down, please retry")
TOO_MANY_CONNECTIONS = Reply.parse("421 4.7.0 Too many connections, please retry")
TOO_MANY_ERRORS = Reply.parse("421 4.7.0 Too many errors")
TIMED_OUT = Reply.parse("421 4.4.2 Timeout exceeded")
UNTRUSTED_CLIENT = Reply.parse("421 4.7.0 This filter does not take mail from your address")
LOCAL_ERROR = Reply.parse("451 4.3.0 Local problem, please retry")
NOT_ACCEPTING_MAIL = Reply.parse("451 4.3.5 Not taking mail now, please retry")
UPSTREAM_ERROR = Reply.parse("451 4.4.2 The mail server is not available, please retry")
STORAGE_ERROR = Reply.parse("452 4.3.1 Storage is not available, please retry")
TOO_MANY_RECIPIENTS = Reply.parse("452 4.5.3 Too many recipients")
BAD_SYNTAX = Reply.parse("501 5.5.4 Bad command syntax")
BAD_SEQUENCE = Reply.parse("503 5.5.1 Bad sequence of commands")
NOT_AUTHORIZED = Reply.parse("550 5.7.0 Insufficient authorization")
SPAM = Reply.parse("550 5.7.1 Message rejected as spam")
TOO_LARGE = Reply.parse("552 5.3.4 Message exceeds the size limit")
TOO_MANY_HEADERS = Reply.parse("552 5.3.4 Message has too many X-Spam headers")
NO_RECIPIENTS = Reply.parse("554 5.5.1 No valid recipients")
