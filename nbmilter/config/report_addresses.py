"""Settings of the addresses to which users forward misclassified mail."""

import re
from functools import cached_property
from typing import Annotated, Literal, Self

from nbmilter.config.values import KeyConflictError, Section, describe_setting


class ReportAddress(str):
    """An email address in lower case, with no character that is special to Postfix."""

    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(r"[\w.-]+@[\w-]+(\.[\w-]+)+", text, re.ASCII):
            raise ValueError("write a whole ASCII address with no +, such as spam@example.org")
        return super().__new__(cls, text.lower())


class ReportAddressSettings(Section, frozen=True, dict=True):
    spam: Annotated[
        tuple[ReportAddress, ...],
        describe_setting("Addresses for reports of spam: [spam@example.org]."),
    ] = ()
    ham: Annotated[
        tuple[ReportAddress, ...],
        describe_setting("Addresses for reports of false positives: [not-spam@example.org]."),
    ] = ()
    reply: Annotated[
        bool, describe_setting("Answer each report with a message that says what was learned.")
    ] = True

    def __post_init__(self) -> None:
        if shared := set(self.spam) & set(self.ham):
            raise KeyConflictError("ham", f"{min(shared)} is also an address for spam")

    @cached_property
    def labels_by_address(self) -> dict[str, Literal["spam", "ham"]]:
        return {**dict.fromkeys(self.spam, "spam"), **dict.fromkeys(self.ham, "ham")}

    def find_address(self, recipient: str) -> str | None:
        """Return the report address that `recipient` is, ignoring case, quotes and +extension."""
        local_part, _, domain = recipient.lower().replace('"', "").rpartition("@")
        address = f"{local_part.partition('+')[0]}@{domain.removesuffix('.')}"
        return address if address in self.labels_by_address else None
