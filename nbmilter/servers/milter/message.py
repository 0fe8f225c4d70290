"""One message at the milter: reassembled from packets, and answered with modifications."""

import re
from itertools import islice

from msgspec.structs import replace

from nbmilter.delivery.reinjection import (
    BYPASS_TOKEN_HEADER,
    create_reinjection_route,
    send_unfiltered,
)
from nbmilter.delivery.smtp_client import MessageRefusedError
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.policy import Delivery
from nbmilter.filtering.probes import report_probe_envelope
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.header_rewriting import find_reserved_fields, find_subject, has_subject_tag
from nbmilter.protocol import milter as codec
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply

# Postfix scans all headers for each deletion, so the cost is quadratic.
MAX_FORGED_HEADERS = 1000
_REINJECTION_TIMEOUT_SECONDS = 90  # Postfix's milter_content_timeout is 300 s for all copies.
_BYPASS_TOKEN = re.compile(
    rb"%b(?<![^\n]%b): ([A-Za-z0-9]*)" % ((BYPASS_TOKEN_HEADER.encode(),) * 2)
)
_PROFILE = ListenerProfile("milter")


class MilterMessage:
    def __init__(self, pipeline: Pipeline, envelope: Envelope) -> None:
        self.envelope = envelope
        self.requires_token = False  # True on the reinjection listener.
        self._store = pipeline.store
        self._job = pipeline.create_job(envelope, _PROFILE)
        self._spool = self._job.create_spool()
        self._has_body = False
        self._bypass_token: str | None = None
        report_probe_envelope(envelope.sender.address, self._job.settings)

    def add_recipient(self, recipient: EnvelopeAddress) -> None:
        self.envelope.recipients.append(recipient)
        if not self.requires_token:
            self._job.start_checks()

    def add_headers(self, block: bytes) -> None:
        if self._bypass_token is None and (match := _BYPASS_TOKEN.search(block)):
            self._bypass_token = match[1].decode()
        self._spool.write(block)

    def add_body(self, data: bytes) -> None:
        if not self._has_body:
            self._has_body = True
            self._spool.write(b"\r\n")
            self._job.start_header_checks(self._spool)
        self._spool.write(data)

    def close(self) -> None:
        self._spool.close()
        self._job.close()

    async def build_response(self) -> bytes:
        """Filter the message, and return the packets that answer SMFIC_BODYEOB."""
        if response := self._check_bypass_token():
            self.close()
            return response
        job, edits = self._job, None
        try:
            if deliveries := await job.prepare(self._spool):
                # A milter can edit only the original message, so other copies are reinjected.
                *copies, original = deliveries
                for delivery in copies:
                    job.record_reply(delivery, await self._reinject_copy(delivery))
                edits = self._encode_edits(original)
                job.record_reply(
                    original, replies.TOO_MANY_HEADERS if edits is None else replies.OK
                )
            reply = await job.commit()
        except Exception as error:
            reply = await job.roll_back(error)
        if not reply.ok:
            return codec.encode_smtp_reply(reply.wire)
        return codec.DISCARD if edits is None else edits + codec.CONTINUE

    def _check_bypass_token(self) -> bytes | None:
        """Return the response for reinjected mail, or None if the message must be filtered."""
        token = self._bypass_token
        try:
            if token and self._store.bypass_tokens.verify_token(token, self.envelope):
                return codec.encode_delete_header(BYPASS_TOKEN_HEADER.encode(), 1) + codec.CONTINUE
        except OSError:
            return codec.encode_smtp_reply(replies.STORAGE_ERROR.wire)
        if self.requires_token:
            reason = "no valid token on the reinjection listener"
            self._job.record_failure(replies.NOT_AUTHORIZED, reason)
            return codec.encode_smtp_reply(replies.NOT_AUTHORIZED.wire)
        return None

    def _encode_edits(self, delivery: Delivery) -> bytes | None:
        """Return the packets that apply `delivery`, or None if over MAX_FORGED_HEADERS."""
        packets = []
        if delivery.strip_headers and (
            forged := list(
                islice(
                    find_reserved_fields(self._job.content, self._job.authserv_id),
                    MAX_FORGED_HEADERS + 1,
                )
            )
        ):
            if len(forged) > MAX_FORGED_HEADERS:
                return None
            # Postfix renumbers after each edit, so delete from last to first, before inserting.
            packets += [codec.encode_delete_header(name, index) for name, index in reversed(forged)]
        if tag := self._job.get_subject_tag(delivery):
            packets.append(self._encode_subject_tag(tag))
        for index, (header_name, value) in enumerate(delivery.headers):
            # The milter protocol folds a value with a bare LF.
            packets.append(codec.encode_insert_header(index, header_name, value.replace("\r", "")))
        if len(delivery.recipients) != len(self.envelope.recipients):
            remaining = set(delivery.recipients)
            packets += [
                codec.encode_delete_recipient(recipient.address)
                for recipient in self.envelope.recipients
                if recipient not in remaining
            ]
        return b"".join(packets)

    def _encode_subject_tag(self, tag: str) -> bytes:
        content = self._job.content
        if (span := find_subject(content)) is None:
            return codec.encode_insert_header(0, "Subject", tag)
        start, end = span
        if has_subject_tag(content, start, tag):
            return b""
        value = content[start:end].removesuffix(b"\r").replace(b"\r\n", b"\n")
        return codec.encode_change_header(b"Subject", 1, b" %b %b" % (tag.encode(), value))

    async def _reinject_copy(self, delivery: Delivery) -> Reply:
        try:
            return await send_unfiltered(
                create_reinjection_route(self._job.settings, _PROFILE.name),
                self._store,
                replace(self.envelope, recipients=list(delivery.recipients)),
                self._job.content,
                delivery.headers,
                strip=delivery.strip_headers,
                authserv_id=self._job.authserv_id,
                subject_tag=self._job.get_subject_tag(delivery),
                timeout_seconds=_REINJECTION_TIMEOUT_SECONDS,
            )
        except MessageRefusedError as error:
            return error.reply
