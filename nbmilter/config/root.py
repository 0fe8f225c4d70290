"""The top level of the settings file."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from msgspec import field

from nbmilter.config.checks import CheckSettings
from nbmilter.config.correspondents import CorrespondentSettings, SubmissionSettings
from nbmilter.config.learning import LearningSettings, ModelSettings
from nbmilter.config.listeners import Limits, MilterSettings, ProxySettings
from nbmilter.config.policy import (
    AllowEntry,
    DenyEntry,
    Domain,
    ListIndex,
    ThresholdOverrides,
    Thresholds,
)
from nbmilter.config.report_addresses import ReportAddressSettings
from nbmilter.config.rules import CustomRule, check_unique_names
from nbmilter.config.spamd import SpamdSettings, SubjectTag
from nbmilter.config.values import (
    AddressOrDomain,
    Count,
    KeyConflictError,
    Network,
    Section,
    describe_setting,
)
from nbmilter.config.web import DigestSettings, HttpSettings, JournalSettings, QuarantineSettings


class Settings(Section, frozen=True, dict=True):
    state_dir: Annotated[
        Path,
        describe_setting(
            "The directory for the model, training samples, quarantine, journal and feedback."
        ),
    ] = Path("/var/lib/nbmilter")
    store: Annotated[
        str | None,
        describe_setting(
            "The postgresql:// URL of a database that several hosts share. Unset means SQLite "
            "in `state_dir`."
        ),
    ] = None
    workers: Annotated[
        Count | None,
        describe_setting(
            "The number of worker processes that filter mail. Unset means one per core, up to 8."
        ),
    ] = None
    mode: Annotated[
        Literal["filter", "shadow"],
        describe_setting(
            "filter applies the thresholds. shadow delivers all mail unchanged, and only adds "
            "X-Nbmilter-Status."
        ),
    ] = "filter"
    hostname: Annotated[
        AddressOrDomain | None,
        describe_setting(
            "The host name in nbmilter's SMTP greetings. Unset means the system's host name."
        ),
    ] = None
    domains: Annotated[
        tuple[Domain, ...] | None,
        describe_setting(
            "The site's own domains, with their subdomains. Unset means Postfix's mydestination, "
            "relay_domains, virtual_alias_domains and virtual_mailbox_domains."
        ),
    ] = None
    internal_networks: Annotated[
        tuple[Network, ...] | None,
        describe_setting(
            "Client networks whose mail to other domains is outgoing, and passes unchanged. "
            "Unset means Postfix's mynetworks."
        ),
    ] = None
    proxy: Annotated[
        ProxySettings | None,
        describe_setting(
            "The SMTP proxy. It is enabled if this section is present, or if there is no "
            "milter section."
        ),
    ] = None
    milter: Annotated[
        MilterSettings | None,
        describe_setting("The milter. It is enabled if this section is present."),
    ] = None
    submission: Annotated[
        SubmissionSettings | None,
        describe_setting(
            "The submission milter, through which a proxy sees outgoing mail. It changes no "
            "message. It is enabled unless this is null or there is a milter section."
        ),
    ] = SubmissionSettings()
    spamd: Annotated[
        SpamdSettings | None,
        describe_setting(
            "The listener for Exim, spamc and other SpamAssassin clients. It is enabled if this "
            "section is present."
        ),
    ] = None
    http: Annotated[
        HttpSettings,
        describe_setting("The HTTP server for metrics, health checks and the console."),
    ] = HttpSettings()
    thresholds: Annotated[
        Thresholds,
        describe_setting(
            "The score, from 0 to 10, at which each action applies. null disables a threshold."
        ),
    ] = Thresholds()
    subject_tag: Annotated[
        SubjectTag | None,
        describe_setting(
            'A prefix for the subject of flagged mail, such as "[SPAM]". It breaks the DKIM '
            "signature, and training removes it. Unset means that no subject is changed."
        ),
    ] = None
    recipients: Annotated[
        dict[AddressOrDomain, ThresholdOverrides],
        describe_setting(
            "Threshold overrides for a recipient domain or address: {example.org: {spam: 4.0}}."
        ),
    ] = field(default_factory=dict)
    allow: Annotated[
        tuple[AllowEntry, ...],
        describe_setting("Senders, domains and networks whose mail is always delivered."),
    ] = ()
    deny: Annotated[
        tuple[DenyEntry, ...],
        describe_setting("Senders, domains and networks whose mail scores 10.0."),
    ] = ()
    rules: Annotated[
        tuple[CustomRule, ...],
        describe_setting(
            "Rules that match a header, sender, link domain, attachment name or check result, and "
            "adjust the score or set the action. See docs/rules.md."
        ),
    ] = ()
    checks: Annotated[
        CheckSettings,
        describe_setting("Sender checks: SPF, DKIM, DMARC, reverse DNS and DNS lists."),
    ] = CheckSettings()
    trusted_verifier: Annotated[
        str | None,
        describe_setting(
            "The authserv-id in the Authentication-Results header of a verifier that runs "
            "before nbmilter and removes forged copies. It is used where `checks` has no results. "
            "Unset means that no such header is trusted."
        ),
    ] = None
    filter_own_users: Annotated[
        bool,
        describe_setting("Whether the milter also filters mail from SASL-authenticated clients."),
    ] = False
    correspondents: Annotated[
        CorrespondentSettings, describe_setting("Replies, and mail from those whom users write to.")
    ] = CorrespondentSettings()
    limits: Annotated[
        Limits, describe_setting("Limits on message size, recipients and connections.")
    ] = Limits()
    model: Annotated[ModelSettings, describe_setting("The naive Bayes classifier.")] = (
        ModelSettings()
    )
    learning: Annotated[
        LearningSettings,
        describe_setting("The sources, validation and retention of training samples."),
    ] = LearningSettings()
    report_addresses: Annotated[
        ReportAddressSettings,
        describe_setting(
            "Addresses to which users forward misclassified mail. Their mail reaches no mailbox."
        ),
    ] = ReportAddressSettings()
    quarantine: Annotated[
        QuarantineSettings, describe_setting("The quarantine's size limit and retention.")
    ] = QuarantineSettings()
    journal: Annotated[
        JournalSettings, describe_setting("The journal, which records every filtered message.")
    ] = JournalSettings()
    digest: Annotated[
        DigestSettings,
        describe_setting("Digests: messages that list each recipient's quarantined mail."),
    ] = DigestSettings()

    def __post_init__(self) -> None:
        if self.store and not self.store.startswith(("postgresql://", "postgres://")):
            raise KeyConflictError("store", "write a postgresql:// URL, or leave it out for SQLite")
        check_unique_names(self.rules)
        self.thresholds.check_order("thresholds")
        for name in self.recipients:
            self.get_thresholds(name).check_order(f"recipients.{name}")

    @property
    def effective_proxy(self) -> ProxySettings | None:
        """The settings of the enabled proxy. It is also enabled if no listener is configured."""
        return self.proxy or (None if self.milter else ProxySettings())

    @property
    def effective_submission(self) -> SubmissionSettings | None:
        """The settings of the enabled submission milter. The milter makes it unnecessary."""
        return None if self.milter else self.submission

    @property
    def model_path(self) -> Path:
        return self.state_dir / "model"

    @cached_property
    def allow_index(self) -> ListIndex:
        return ListIndex(self.allow)

    @cached_property
    def deny_index(self) -> ListIndex:
        return ListIndex(self.deny)

    @cached_property
    def effective_hostname(self) -> str:
        return self.hostname or os.uname().nodename

    @cached_property
    def authserv_id(self) -> str:
        """The name in the Authentication-Results that nbmilter writes, or "" if it writes none."""
        return (
            re.sub(r"[^\w.-]", "-", self.effective_hostname[:253], flags=re.ASCII)
            if self.checks.enabled
            else ""
        )

    def get_thresholds(self, recipient: str, mailbox: str = "") -> Thresholds:
        """Apply the overrides for `recipient`'s domain, for `mailbox`, then for `recipient`."""
        thresholds = self.thresholds
        if self.recipients:
            local_part, _, domain = recipient.lower().rpartition("@")
            without_extension = local_part.partition("+")[0]
            for name in (
                domain,
                mailbox,
                f"{without_extension}@{domain}",
                f"{local_part}@{domain}",
            ):
                if overrides := self.recipients.get(name):  # type: ignore[call-overload]
                    thresholds = thresholds.apply_overrides(overrides)
        return thresholds
