"""Enumerations that several packages share. Their values are stored, and appear in the output."""

from enum import StrEnum
from typing import Literal

Label = Literal["ham", "spam"]
LabelEventState = Literal[
    "accepted",  # Effective. A message has at most one event in this state.
    "repeated",  # Has the effective event's label, and takes effect if that event is undone.
    "replaced",  # Superseded by the other label, and takes effect again if that is undone.
    "pending",  # Submitted by a user, and not yet validated.
    "waiting",  # Failed batch validation, and awaits the administrator's decision.
    "personal",  # From a domain's API key. It applies to one mailbox, and is never fitted.
    "undone",
    "forgotten",
    "expired",
]
# Where a label event came from.
LABEL_SOURCES = (
    "train",
    "init",
    "feedback",
    "watched",
    "dovecot",
    "report",
    "journal",
    "spamd",
    "release",
    "confirm",
    "digest",
    "api",
    "api-domain",
    "reply",
)


class Classification(StrEnum):
    """The `verdict` of the journal and of `--json` output."""

    HAM = "ham"
    UNSURE = "unsure"
    SPAM = "spam"


class ApiScope(StrEnum):
    """A group of routes that an API key may use."""

    SCAN = "scan"
    TRAIN = "train"
    QUARANTINE = "quarantine"
    JOURNAL = "journal"
    LISTS = "lists"
    STATUS = "status"


class Action(StrEnum):
    """What happened to a message, as recorded in the journal."""

    DELIVER = "delivered"
    FLAG = "flagged"
    QUARANTINE = "quarantined"
    REJECT = "rejected"  # As spam.
    DEFER = "deferred"  # Any 4xx reply.
    REFUSE = "refused"  # A 5xx reply for a reason other than spam.
    REPORT = "reported"  # Accepted for a report address.
    RELEASE = "released"
    CONFIRM = "confirmed"
    DELETE = "deleted"
    RESTORE = "restored"  # A deletion was undone.
    EXPIRE = "expired"


# The actions that a score selects. Deferred mail is retried, so it would be counted twice.
SCORED_ACTIONS = (Action.DELIVER, Action.FLAG, Action.QUARANTINE, Action.REJECT)
LISTENER_ACTIONS = (*SCORED_ACTIONS, Action.DEFER, Action.REFUSE, Action.REPORT)
ACTION_VALUES = tuple(action.value for action in Action)
