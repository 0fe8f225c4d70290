"""The parameters and bodies of the API. Docstrings and descriptions go into the OpenAPI document.

Replies that a command also prints are in `nbmilter.schemas`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from nbmilter.enums import Action, Label
from nbmilter.schemas import JournalEntryOutput, ListEntryOutput, Output, QuarantinedMessageOutput
from nbmilter.storage.search.terms import MAX_SEARCH_CHARACTERS
from nbmilter.storage.training.submission import SubmissionOutcome

MAX_PAGE_SIZE = 500

Name = Annotated[str, Meta(min_length=1, max_length=320)]
Timestamp = Annotated[float, Meta(ge=0, le=2**33, description="Seconds since the Unix epoch.")]
Score = Annotated[float, Meta(ge=0, le=10)]
SearchText = Annotated[
    str,
    Meta(
        max_length=MAX_SEARCH_CHARACTERS,
        description='Words, "phrases", addresses, ids, `from:ADDRESS` and `to:ADDRESS`.',
    ),
]
PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE, description="The maximum item count.")]
RowCursor = Annotated[str, Meta(pattern="^[0-9]{0,18}$", description="The last page's `next`.")]


class Input(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class NoParameters(Input):
    pass


class ScanParameters(Input, kw_only=True):
    recipient: Annotated[
        Name, Meta(description="Apply this recipient's thresholds, entries and corrections.")
    ] = ""
    sender: Annotated[Name, Meta(description="The envelope sender. `<>` is the null sender.")] = ""
    client: Annotated[Name, Meta(description="The IP address of the SMTP client.")] = ""
    helo: Annotated[Name, Meta(description="The HELO name of `client`.")] = ""


class TrainParameters(Input, kw_only=True):
    label: Label
    recipient: Annotated[
        Name, Meta(description="Whose correction this is. Required with a domain key.")
    ] = ""
    is_import: Annotated[
        bool, Meta(description="Part of a bulk import, which never overrides a correction.")
    ] = field(default=False, name="import")


class RowPageParameters(Input, kw_only=True):
    q: SearchText = ""
    since: Timestamp = 0
    limit: PageSize = 50
    cursor: RowCursor = ""

    @property
    def after(self) -> int | None:
        return int(self.cursor) if self.cursor.strip() else None


class QuarantineParameters(RowPageParameters, kw_only=True):
    recipient: Annotated[Name, Meta(description="Only the mail for this address.")] = ""
    state: Literal["any", "unconfirmed", "confirmed"] = "any"


class RecipientParameters(Input, kw_only=True):
    recipient: Annotated[
        list[Name],
        Meta(max_length=50, description="Only these. The default is all that the key sees."),
    ] = []


class JournalParameters(RowPageParameters, kw_only=True):
    until: Timestamp | None = None
    action: Action | None = None
    min_score: Score | None = None
    max_score: Score | None = None


class ListParameters(Input, kw_only=True):
    recipient: Annotated[Name, Meta(description="Only this address's or domain's entries.")] = ""
    limit: PageSize = 50
    cursor: Annotated[str, Meta(max_length=4000, description="The last page's `next`.")] = ""


class ListEntryKey(Input, kw_only=True):
    entry: Annotated[
        Name,
        Meta(description="An address, a domain or a network.", examples=["news@shop.example"]),
    ]
    recipient: Annotated[
        Name,
        Meta(description="An address or a domain. The default, the site, needs a site key."),
    ] = ""


class ListEntryInput(ListEntryKey, kw_only=True):
    """An allow or deny entry."""

    unauthenticated: Annotated[
        bool, Meta(description="Allow the sender's mail even if it is not authenticated.")
    ] = False


class TrainingResult(Output):
    """What a submitted message changed. With a domain key the outcome is always `personal`."""

    label: Label
    outcome: Literal[SubmissionOutcome, "personal"]


class RecipientStateOutput(Output):
    """A quarantined message's state for one recipient."""

    recipient: str
    confirmed: bool
    expires_at: float | None


class QuarantinedMessageDetails(QuarantinedMessageOutput):
    """A quarantined message, with the start of its visible text."""

    states: list[RecipientStateOutput]
    text: str


class ActionResult(Output):
    """The recipients for whom a quarantined message was released, confirmed or deleted."""

    id: str
    action: Action
    recipients: list[str]


class QuarantinePage(Output):
    """Quarantined messages, newest first. `next` is null on the last page."""

    items: list[QuarantinedMessageOutput]
    next: str | None


class JournalPage(Output):
    """Journal entries, newest first. `next` is null on the last page."""

    items: list[JournalEntryOutput]
    next: str | None


class ListEntryPage(Output):
    """Stored entries, by recipient and entry. `next` is null on the last page."""

    items: list[ListEntryOutput]
    next: str | None


class ErrorDetails(Output):
    """`code` is for programs, and `message` for people."""

    code: str
    message: str


class ErrorOutput(Output):
    """The body of every reply with a 4xx or 5xx status."""

    error: ErrorDetails
