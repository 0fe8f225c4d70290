"""One message at the submission milter, which records outgoing mail and accepts it unchanged.

The exception is mail to a report address, which it takes from Postfix.
"""

from msgspec.structs import replace

from nbmilter.filtering.filter_job import FilterJob, ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.report_intake import select_report_recipients
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.mail.spool import Spool
from nbmilter.protocol import milter as codec

MAX_HEADER_BYTES = 256 * 1024  # A message with more is not recorded.
_PROFILE = ListenerProfile("milter")


class SubmissionMessage:
    def __init__(self, pipeline: Pipeline, envelope: Envelope) -> None:
        self.envelope = replace(envelope, client=replace(envelope.client))
        self.requires_token = False  # Ignored: no mail is reinjected through this milter.
        self._pipeline = pipeline
        self._header_block = bytearray()
        self._settings = pipeline.settings.current
        self._has_body = False
        self._report: tuple[FilterJob, Spool] | None = None

    def add_recipient(self, recipient: EnvelopeAddress) -> None:
        self.envelope.recipients.append(recipient)
        if not self._report and self._settings.report_addresses.find_address(recipient.address):
            job = self._pipeline.create_job(self.envelope, _PROFILE)
            self._report = job, job.create_spool()

    def add_headers(self, block: bytes) -> None:
        if len(self._header_block) <= MAX_HEADER_BYTES:
            self._header_block += block
        if self._report:
            self._report[1].write(block)

    def add_body(self, data: bytes) -> None:
        """Discard `data`, unless the message is a report."""
        if self._report:
            self._report[1].write(data if self._has_body else b"\r\n" + data)
        self._has_body = True

    def close(self) -> None:
        self._header_block.clear()
        for resource in self._report or ():
            resource.close()

    async def build_response(self) -> bytes:
        pipeline, envelope, edits = self._pipeline, self.envelope, b""
        if self._report:
            job, spool = self._report
            if not (reply := await job.store_report_only(spool)).ok:
                return codec.encode_smtp_reply(reply.wire)
            recipients = select_report_recipients(envelope, job.settings)
            if len(recipients) == len(envelope.recipients):
                return codec.DISCARD
            edits = b"".join(codec.encode_delete_recipient(each.address) for each in recipients)
        if len(self._header_block) <= MAX_HEADER_BYTES:
            settings = self._settings
            directions = await pipeline.direction_resolver.resolve_directions(envelope, settings)
            message = parse_message(bytes(self._header_block) + b"\r\n")
            pipeline.correspondent_recorder.record_outgoing(envelope, message, directions, settings)
        return edits + codec.CONTINUE
