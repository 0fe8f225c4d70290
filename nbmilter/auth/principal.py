"""The identity on whose behalf a service acts, and the scope of its access."""

from dataclasses import dataclass
from typing import Self

from nbmilter.errors import PermissionDeniedError


@dataclass(frozen=True, kw_only=True)
class Principal:
    """An administrator, or a caller that is limited to `recipients` and `domains`.

    Both sets contain lowercase values. A principal with neither has no access.
    """

    name: str  # Recorded in the journal, and as the submitter of training samples.
    is_administrator: bool = False
    recipients: frozenset[str] = frozenset()
    domains: frozenset[str] = frozenset()  # A domain does not include its subdomains.

    @classmethod
    def for_administrator(cls, name: str) -> Self:
        return cls(name=name, is_administrator=True)

    @classmethod
    def for_recipient(cls, address: str) -> Self:
        return cls(name=address, recipients=frozenset({address.lower()}))

    def can_access_recipient(self, address: str) -> bool:
        address = address.lower()
        _, separator, domain = address.rpartition("@")
        is_in_domains = bool(separator) and domain in self.domains
        return self.is_administrator or address in self.recipients or is_in_domains

    def require_administrator(self) -> None:
        """Raise PermissionDeniedError unless this principal is an administrator."""
        if not self.is_administrator:
            raise PermissionDeniedError(f"{self.name} is not an administrator")
