"""The page that explains one journal entry, and the form that trains on its copy."""

from typing import cast

from aiohttp import web

from nbmilter.classifier.explanation import explain_log_odds
from nbmilter.errors import InvalidInputError, NotFoundError
from nbmilter.mail.parser import parse_message
from nbmilter.storage.journal.lookup import load_journal_message
from nbmilter.storage.training.label_events import LABELS, Label
from nbmilter.training.journal_explanation import explain_arrival
from nbmilter.web.console.request_context import RequestContext
from nbmilter.web.console.responses import create_redirect

_MAX_CONTRIBUTIONS = 14
_MAX_TEXT_CHARACTERS = 3000
_OUTCOME_TEXTS = frozendict(
    known="This message is already trained as {}.",
    digest="Not trained as {}: this message is one of nbmilter's digests.",
)


def show_entry(context: RequestContext) -> web.Response:
    store, settings = context.store, context.settings
    message = load_journal_message(store, _get_entry_id(context))
    parsed = None if message.content is None else parse_message(message.content)
    contributions, current_score = [], None
    if parsed and message.envelope and (model := context.model.get_model()).is_ready:
        parsed.check_results = message.envelope.check_results
        current = explain_log_odds(model, parsed)
        contributions = current.contributions[:_MAX_CONTRIBUTIONS]
        current_score = model.metadata.calibration.compute_score(current.log_odds)
    explanation = explain_arrival(store, message, settings.trusted_verifier)
    return context.render_page(
        "journal_entry.html",
        message=message,
        entry=message.entry,
        explanation=explanation._replace(
            contributions=explanation.contributions[:_MAX_CONTRIBUTIONS]
        ),
        current_contributions=contributions,
        current_score=current_score,
        text=parsed and parsed.text[:_MAX_TEXT_CHARACTERS],
        missing_copy_text="" if parsed else message.describe_missing_copy(settings.journal),
    )


def train_on_entry(context: RequestContext) -> web.Response:
    label = cast(Label, context.get_choice("label", ("", *LABELS)))
    if not label:
        raise InvalidInputError("label is missing, expected ham or spam")
    entry_id = _get_entry_id(context)
    try:
        outcome = context.training_service.submit_journal_entry(entry_id, label, source="journal")
    except NotFoundError:  # The copy expired after the page was loaded. Its page says what to do.
        return create_redirect(context.build_url("entry", id=entry_id))
    if outcome in _OUTCOME_TEXTS:
        return context.redirect_back(("info", _OUTCOME_TEXTS[outcome].format(label)))
    return context.redirect_back(("success", f"Trained as {label}. The Lessons page can undo it."))


def _get_entry_id(context: RequestContext) -> int:
    if (entry_id := context.get_integer("id")) is None:
        raise InvalidInputError("id is missing, expected a journal ID")
    return entry_id
