"""Settings of the HTTP port, the quarantine, the journal and digests."""

import re
from typing import Annotated, Literal, Self

from msgspec import Meta

from nbmilter.classifier.options import MIN_HAM_TO_QUARANTINE
from nbmilter.config.values import (
    Address,
    AddressOrDomain,
    Count,
    KeyConflictError,
    Lifetime,
    Section,
    Size,
    describe_setting,
)


class BaseUrl(str):
    """An http or https URL, without a trailing slash."""

    def __new__(cls, text: str) -> Self:
        pattern = r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?(/[\w.~/-]*)?"
        if not re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE):
            raise ValueError("write a URL such as https://spam.example.org, with no ? or #")
        return super().__new__(cls, text.rstrip("/"))


class TimeOfDay(str):
    """HH:MM on the 24-hour clock."""

    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", text):
            raise ValueError("write a time from 00:00 to 23:59, such as 08:00")
        return super().__new__(cls, text.zfill(5))


class HttpSettings(Section, frozen=True):
    listen: Annotated[
        Address,
        describe_setting("The address on which /metrics, /healthz and the console are served."),
    ] = Address("127.0.0.1:9325")
    base_url: Annotated[
        BaseUrl | None,
        describe_setting("The public URL of the console, behind your reverse proxy."),
    ] = None

    @property
    def local_url(self) -> str:
        is_wildcard = self.listen.host in ("0.0.0.0", "::")
        address = f"localhost:{self.listen.port}" if is_wildcard else self.listen
        return f"http://{address}"


class QuarantineSettings(Section, frozen=True):
    min_ham_lessons: Annotated[
        int,
        Meta(ge=0),
        describe_setting(
            "The number of ham training samples that the model needs to quarantine or reject "
            "mail. With fewer, it only flags spam."
        ),
    ] = MIN_HAM_TO_QUARANTINE
    max_size: Annotated[
        Size,
        describe_setting(
            "The maximum size of the quarantine. When it is full, new spam is delivered "
            "flagged, and nothing is dropped."
        ),
    ] = Size("10GB")
    keep_after_seen: Annotated[
        Lifetime,
        describe_setting(
            "How long quarantined mail is kept after a digest has listed it or a user has "
            "confirmed it as spam."
        ),
    ] = Lifetime("30d")
    max_age: Annotated[
        Lifetime | None,
        describe_setting(
            "How long quarantined mail is kept, even if no digest has listed it. If set, it "
            "replaces `quarantine.keep_after_seen`."
        ),
    ] = None

    def compute_expiry_time(self, quarantined_at: float, notified_at: float) -> float:
        return quarantined_at + self.max_age if self.max_age else notified_at + self.keep_after_seen


class JournalSettings(Section, frozen=True):
    max_age: Annotated[Lifetime, describe_setting("How long journal entries are kept.")] = Lifetime(
        "30d"
    )
    copies: Annotated[
        Literal["borderline", "all", "none"],
        describe_setting(
            "Which delivered mail is kept as a truncated copy, for `explain ID` and `train ID`. "
            "borderline is mail that scores from 3.0 to 8.0. none also deletes the existing "
            "copies. Outgoing mail is never kept."
        ),
    ] = "borderline"
    copy_max_age: Annotated[
        Lifetime, describe_setting("How long copies are kept, at most as long as their entries.")
    ] = Lifetime("7d")
    copy_max_size: Annotated[
        Size, describe_setting("The maximum compressed size of all copies. The oldest go first.")
    ] = Size("1GB")


class DigestSettings(Section, frozen=True):
    sender: Annotated[
        AddressOrDomain | None,
        describe_setting(
            "The From address of digests. They are sent only if this, `digest.domains` and "
            "`http.base_url` are set."
        ),
    ] = None
    domains: Annotated[
        tuple[AddressOrDomain, ...],
        describe_setting("The recipient domains that get digests."),
    ] = ()
    times: Annotated[
        tuple[TimeOfDay, ...],
        describe_setting("The times of day at which digests are sent, in the system's time zone."),
    ] = (TimeOfDay("08:00"),)
    max_messages: Annotated[
        Count,
        describe_setting(
            "The maximum number of messages in one digest. The rest are listed in the next."
        ),
    ] = 200
    link_life: Annotated[
        Lifetime, describe_setting("How long the links in a digest are valid.")
    ] = Lifetime("30d")
    summary: Annotated[
        bool,
        describe_setting(
            "Whether to send a daily summary of the quarantined mail of recipients who get no "
            "digest. It needs no other setting."
        ),
    ] = True
    summary_recipient: Annotated[
        AddressOrDomain | None,
        describe_setting("The address that gets the summary, in place of postmaster."),
    ] = None

    def __post_init__(self) -> None:
        if self.summary_recipient and "@" not in self.summary_recipient:
            raise KeyConflictError("summary_recipient", "write an address, such as it@example.org")
        if self.sender and not ("@" in self.sender and self.sender.isascii()):
            raise KeyConflictError(
                "sender", "write an ASCII address, such as quarantine@example.org"
            )
        if any("@" in domain for domain in self.domains):
            raise KeyConflictError(
                "domains", "write domains, such as example.org, and no addresses"
            )
