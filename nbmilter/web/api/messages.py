"""The routes whose body is a message: scan and train."""

import ipaddress
from functools import partial

from nbmilter.auth.principal import Principal
from nbmilter.errors import InvalidInputError
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.filtering.scan_requests import scan_submitted_message
from nbmilter.mail.envelope import Client, EnvelopeAddress
from nbmilter.mail.inferred_envelope import MBOX_LINE, infer_envelope
from nbmilter.schemas import ScoreOutput
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.service import TrainingService
from nbmilter.web.api.context import ApiRequest
from nbmilter.web.api.schemas import ScanParameters, TrainingResult, TrainParameters


async def scan_message(request: ApiRequest[ScanParameters]) -> ScoreOutput:
    """Score a message. Nothing is stored."""
    task = partial(_scan_content, request.principal, request.parameters, request.body)
    return await request.message_pool.run_task(request.settings, task)


async def train_message(request: ApiRequest[TrainParameters]) -> TrainingResult:
    """Learn a message. A domain key's label applies only to the mailbox of `recipient`."""
    task = partial(_train_content, request.principal, request.parameters, request.body)
    return await request.message_pool.run_task(request.settings, task)


async def _scan_content(
    principal: Principal, parameters: ScanParameters, content: bytes, pipeline: Pipeline
) -> ScoreOutput:
    envelope = infer_envelope(content)
    # A recipient from the headers would apply the entries of a mailbox that is not authorized.
    envelope.recipients = []
    if parameters.recipient:
        _resolve_mailbox(pipeline, principal, parameters.recipient)
        envelope.recipients = [EnvelopeAddress.parse(parameters.recipient)]
    if parameters.sender:
        envelope.sender = EnvelopeAddress.parse(parameters.sender)
    if parameters.client:
        try:
            address = ipaddress.ip_address(parameters.client)
        except ValueError:
            raise InvalidInputError(f"client {parameters.client!r} is not an IP address") from None
        envelope.client = Client(str(address), helo=parameters.helo)
    # Before each scan, so that it sees the entry or the label of the previous request.
    pipeline.snapshot_refresher.refresh_snapshot()
    report = await scan_submitted_message(pipeline, envelope, _remove_mbox_line(content))
    result = report.result
    return ScoreOutput("-", result.log_odds, result.score, report.level.classification, result.rule)


async def _train_content(
    principal: Principal, parameters: TrainParameters, content: bytes, pipeline: Pipeline
) -> TrainingResult:
    label, recipient = parameters.label, parameters.recipient
    if parameters.is_import and (recipient or principal.domains):
        raise InvalidInputError("import needs a key for the whole site, and no recipient")
    if principal.domains and not recipient:
        raise InvalidInputError("recipient is required with a key for a domain")
    mailbox = recipient and _resolve_mailbox(pipeline, principal, recipient)
    content = _remove_mbox_line(content)
    service = TrainingService(pipeline.settings.current, pipeline.store, principal)
    if principal.domains:
        service.submit_personal_correction(content, label, [mailbox])
        # Any other outcome would tell whether another domain has submitted the message.
        return TrainingResult(label, "personal")
    sample = TrainingSample.from_content(
        content, label, mailbox or principal.name, is_correction=not parameters.is_import
    )
    (outcome,) = service.submit_samples([sample], source="api")
    return TrainingResult(label, outcome)


def _resolve_mailbox(pipeline: Pipeline, principal: Principal, address: str) -> str:
    if not address.rpartition("@")[0].strip("*"):
        raise InvalidInputError(f"recipient {address!r} is not an address")
    service = PreferenceService(pipeline.settings.current, pipeline.store, principal)
    return service.resolve_scope(address)


def _remove_mbox_line(content: bytes) -> bytes:
    return content[line.end() :] if (line := MBOX_LINE.match(content)) else content
