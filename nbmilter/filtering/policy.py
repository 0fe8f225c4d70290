"""The decide step: maps a scan result to an action and headers for each recipient. No I/O."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from nbmilter.config.policy import Thresholds
from nbmilter.config.root import Settings
from nbmilter.enums import Action, Classification
from nbmilter.filtering import thresholds as levels
from nbmilter.filtering.directions import Direction
from nbmilter.filtering.headers import build_spam_headers
from nbmilter.filtering.scan_result import OUTGOING_REASON, RecipientVerdict, Rule, ScanResult
from nbmilter.filtering.thresholds import ThresholdLevel
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.header_rewriting import Header

_UNKNOWN_DIRECTION = "it may be outgoing mail (set domains and internal_networks)"
_DELIVERY_ORDER = (Classification.SPAM, Classification.UNSURE, Classification.HAM)


class Preferences(Protocol):
    """What the site and each recipient have configured. `Settings` implements it."""

    @property
    def mode(self) -> str: ...

    def get_thresholds(self, recipient: str) -> Thresholds: ...


class Disposition(Struct, frozen=True):
    """The action for a group of recipients."""

    recipients: list[EnvelopeAddress]
    action: Action
    classification: Classification | None  # None if the message bypasses the filter, or failed.
    reason: str
    verdict: RecipientVerdict | None = None  # Set if it differs from the message's verdict.


class Delivery(Disposition, frozen=True):
    """One copy of a message, for all recipients that get the same headers."""

    headers: tuple[Header, ...] = ()
    strip_headers: bool = False  # Whether to remove incoming X-Spam-* and X-Nbmilter-* headers.
    note: str = ""  # Why mail that reached the quarantine or reject threshold is delivered.


class Decision(Struct, frozen=True):
    """Each recipient is in exactly one disposition. If there are `rejections`, they cover all.

    `deliveries` is ordered from flagged to unmodified. The last one continues in the original
    transaction, and is the only one that a failure can't duplicate.
    """

    deliveries: Sequence[Delivery] = ()
    quarantines: Sequence[Disposition] = ()  # One stored copy for each distinct verdict.
    rejections: Sequence[Disposition] = ()
    is_shadow: bool = False

    @property
    def note(self) -> str:
        return next((delivery.note for delivery in self.deliveries if delivery.note), "")


def decide_actions(
    scan_result: ScanResult,
    recipients: Sequence[EnvelopeAddress],
    preferences: Preferences,
    *,
    may_reject: bool = True,
    is_quarantine_full: bool = False,
) -> Decision:
    """Give each of `recipients` a disposition. It is a rejection only if all of them reject."""
    rule, directions = scan_result.rule, scan_result.directions
    verdicts = scan_result.recipient_verdicts
    is_shadow = preferences.mode == "shadow"
    site_restriction = ""
    if is_shadow:
        site_restriction = "shadow mode"
    elif is_quarantine_full:
        site_restriction = "the quarantine is full"
    by_headers: dict[tuple[tuple[Header, ...], RecipientVerdict | None], Delivery] = {}
    quarantined: dict[RecipientVerdict | None, list[EnvelopeAddress]] = {}
    unfiltered = []
    for recipient in recipients:
        direction = directions.get(recipient) if directions else None
        if direction is Direction.OUTGOING or rule is Rule.OWN_USER:
            unfiltered.append(recipient)
            continue
        thresholds = preferences.get_thresholds(recipient.address)
        verdict = verdicts.get(recipient) if verdicts else None
        result = scan_result.apply_verdict(verdict)
        level, note = result.find_level(thresholds), ""
        if level is levels.QUARANTINE or level is levels.REJECT:
            restriction = site_restriction or result.quarantine_restriction
            if not restriction and direction is not Direction.UNKNOWN:
                quarantined.setdefault(verdict, []).append(recipient)
                may_reject = may_reject and level is levels.REJECT
                continue
            level, note = levels.SPAM, f"not quarantined: {restriction or _UNKNOWN_DIRECTION}"
        classification = level.classification
        headers = build_spam_headers(
            result.score,
            result.rule,
            classification,
            thresholds.spam,
            is_shadow=is_shadow,
            test_names=result.tests,
        )
        if (delivery := by_headers.get((headers, verdict))) is None or (note and not delivery.note):
            delivery = by_headers[headers, verdict] = Delivery(
                delivery.recipients if delivery else [],
                Action.DELIVER if is_shadow else level.action,
                classification,
                format_reason(result, level, note),
                verdict,
                headers,
                not is_shadow,
                note,
            )
        delivery.recipients.append(recipient)
    deliveries = list(by_headers.values())
    if len(deliveries) > 1:
        deliveries.sort(key=lambda delivery: _DELIVERY_ORDER.index(delivery.classification))
    if unfiltered:
        reason = scan_result.reason if rule is Rule.OWN_USER else OUTGOING_REASON
        deliveries.append(Delivery(unfiltered, Action.DELIVER, None, reason))
    if is_shadow and len(deliveries) > 1:
        # Shadow mode must not change how mail is delivered, so it never splits a message.
        deliveries = [replace(deliveries[0], recipients=list(recipients))]
    if not quarantined:
        return Decision(deliveries, is_shadow=is_shadow)
    if may_reject and not deliveries:
        return Decision(rejections=_build_dispositions(scan_result, quarantined, levels.REJECT))
    return Decision(deliveries, _build_dispositions(scan_result, quarantined, levels.QUARANTINE))


def get_size_limit(settings: Settings, *, may_refuse: bool) -> int | None:
    """Return `limits.message_size`, or None where it does not apply.

    It does not apply after the queue (`may_refuse` is False), where a refusal would cause a bounce,
    or in shadow mode, which refuses nothing.
    """
    return settings.limits.message_size if may_refuse and settings.mode != "shadow" else None


def _build_dispositions(
    scan_result: ScanResult,
    recipients_by_verdict: dict[RecipientVerdict | None, list[EnvelopeAddress]],
    level: ThresholdLevel,
) -> list[Disposition]:
    return [
        Disposition(
            recipients,
            level.action,
            level.classification,
            format_reason(scan_result.apply_verdict(verdict), level),
            verdict,
        )
        for verdict, recipients in recipients_by_verdict.items()
    ]


def format_reason(scan_result: ScanResult, level: ThresholdLevel, note: str = "") -> str:
    reason = scan_result.reason or (
        f"reached the {level.name} threshold" if level.name else "scored below the thresholds"
    )
    return "; ".join(filter(None, (reason, scan_result.allow_note, note)))
