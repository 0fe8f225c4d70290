"""A recipient's "Release and always allow" and "Block sender"."""

from nbmilter.errors import InvalidInputError
from nbmilter.filtering.preference_service import parse_pattern
from nbmilter.mail.authentication import get_check_results
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.storage.preferences import ListName
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.web.console.preferences import describe_entry
from nbmilter.web.console.request_context import RequestContext


def find_sender_pattern(parsed_message: ParsedMessage) -> str:
    """Return the entry pattern for the From address, or "" if it can't be one."""
    address = parsed_message.sender_address
    try:
        pattern = parse_pattern(address)
    except InvalidInputError:
        return ""
    return pattern if "@" in pattern else ""  # Any other pattern would match a whole domain.


def add_sender_entry(
    context: RequestContext, message: QuarantinedMessage, list_name: ListName
) -> str:
    """Store an entry for the From address of `message`, and return its description. Blocks."""
    parsed_message = parse_message(context.quarantine_service.read_content(message.id))
    parsed_message.check_results = message.envelope.check_results
    if not (pattern := find_sender_pattern(parsed_message)):
        raise InvalidInputError("this message has no valid From address")
    entry = context.preference_service.add_entry(list_name, pattern, context.principal.name)
    results = get_check_results(parsed_message, context.settings.trusted_verifier)
    if list_name == "deny" or (results and results.is_authenticated(pattern.rpartition("@")[2])):
        return describe_entry(entry)
    return (
        f"{describe_entry(entry)} That applies only to mail that is verified to come from this "
        "sender, and this message was not."
    )
