"""Everything that scoring and fitting need of a message, and its stored form."""

import struct
from typing import NamedTuple

import numpy as np

from nbmilter.classifier.attachment_checks import run_attachment_checks
from nbmilter.classifier.features import FEATURE_DTYPE, Features, extract_features
from nbmilter.classifier.sender import (
    Authentication,
    MailKind,
    NamedCheck,
    Sender,
    Source,
    identify_sender,
)
from nbmilter.classifier.sender_checks import run_sender_checks
from nbmilter.mail.attachments.extraction import merge_attachment_content
from nbmilter.mail.parser import ParsedMessage

_SOURCE = struct.Struct("<QBB??f")


class Analysis(NamedTuple):
    features: Features
    source: Source
    sender: Sender
    checks: list[NamedCheck]  # The named checks that fail. `source` has their sum.

    def add_checks(self, checks: list[NamedCheck]) -> Analysis:
        if not checks:
            return self
        return self._replace(source=self.source.add_checks(checks), checks=self.checks + checks)

    def encode(self) -> bytes:
        return _SOURCE.pack(*self.source) + self.features.tobytes()


def analyze_message(message: ParsedMessage, verifier: str | None = None) -> Analysis:
    attachment_checks = run_attachment_checks(message)
    message = merge_attachment_content(message)
    sender = identify_sender(message, verifier)
    checks = run_sender_checks(message, sender) + attachment_checks
    return Analysis(
        extract_features(message, sender), sender.source.add_checks(checks), sender, checks
    )


def decode_analysis(data: bytes) -> tuple[Features, Source]:
    """Return what `Analysis.encode` stored. The features are a view of `data`."""
    key, authentication, kind, *other_fields = _SOURCE.unpack_from(data)
    source = Source(key, Authentication(authentication), MailKind(kind), *other_fields)
    return np.frombuffer(data, FEATURE_DTYPE, offset=_SOURCE.size), source
