"""Named checks on attachments, which need no training and no authentication results."""

from nbmilter.classifier.sender import FLAG_POINTS, NamedCheck
from nbmilter.mail.attachments.content import NO_CONTENT, combine_contents
from nbmilter.mail.attachments.extraction import load_attachment_content
from nbmilter.mail.attachments.file_names import inspect_file_names
from nbmilter.mail.parser import ParsedMessage

ATTACHMENT_EXECUTABLE = NamedCheck(
    "ATTACHMENT_EXECUTABLE", FLAG_POINTS, "an attached file is executable"
)
ATTACHMENT_DOUBLE_EXTENSION = NamedCheck(
    "ATTACHMENT_DOUBLE_EXTENSION", FLAG_POINTS, "a file name disguises the file's type"
)
ATTACHMENT_PASSWORD_FORM = NamedCheck(
    "ATTACHMENT_PASSWORD_FORM", FLAG_POINTS, "an HTML or SVG attachment asks for a password"
)


def run_attachment_checks(message: ParsedMessage) -> list[NamedCheck]:
    """Return the checks that `message` fails. File names count once, however many are unsafe."""
    content = load_attachment_content(message)
    if content is NO_CONTENT and not message.attachments:
        return []
    names = [attachment.name for attachment in message.attachments]
    content = combine_contents([inspect_file_names(names), content])
    checks = []
    if content.disguised_name:
        checks.append(_add_file_name(ATTACHMENT_DOUBLE_EXTENSION, content.disguised_name))
    elif content.executable_name:
        checks.append(_add_file_name(ATTACHMENT_EXECUTABLE, content.executable_name))
    if content.has_password_form:
        checks.append(ATTACHMENT_PASSWORD_FORM)
    return checks


def _add_file_name(check: NamedCheck, name: str) -> NamedCheck:
    # `!r` escapes control characters and direction overrides.
    return check._replace(description=f"{check.description}: {name!r}")
