"""All named checks, for validating the `check` condition of a rule."""

from nbmilter.classifier import attachment_checks, sender_checks, site_checks
from nbmilter.classifier.sender import NamedCheck


def list_named_checks() -> list[NamedCheck]:
    return [
        value
        for module in (attachment_checks, sender_checks, site_checks)
        for value in vars(module).values()
        if isinstance(value, NamedCheck)
    ]
