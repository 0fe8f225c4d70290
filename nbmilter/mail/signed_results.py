"""Check results in a header, so that a message has them when it returns from a mailbox.

The value is an HMAC and the results as JSON. The HMAC also covers the author and the content,
so a value that is forged, or copied from another message, is ignored.
"""

import base64
import hmac

from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.parser import ParsedMessage

SIGNED_RESULTS_HEADER = "X-Nbmilter-Checks"
STATUS_PARAMETER = " checks="  # In shadow mode, X-Nbmilter-Status ends with this and the value.

_SIGNATURE_BYTES = 18
_LINE_CHARACTERS = 800
_MAX_VALUES = 4


def sign_results(results: CheckResults, message: ParsedMessage, key: bytes) -> str:
    """Return the folded header value for the `results` of `message`."""
    payload = results.encode_json()
    text = base64.b64encode(_compute_signature(payload, message, key) + payload).decode()
    starts = range(0, len(text), _LINE_CHARACTERS)
    return "\r\n\t".join([text[start : start + _LINE_CHARACTERS] for start in starts])


def may_have_signed_results(message: ParsedMessage) -> bool:
    return any(name in message.headers for name in ("x-nbmilter-checks", "x-nbmilter-status"))


def restore_results(message: ParsedMessage, key: bytes) -> None:
    """Set `message.check_results`, if it is None, from a header that was signed with `key`."""
    if message.check_results is not None or not key:
        return
    headers = message.headers
    statuses = headers.get("x-nbmilter-status", [])[:_MAX_VALUES]
    values = headers.get(SIGNED_RESULTS_HEADER.lower(), [])[:_MAX_VALUES]
    for value in values + [status.partition(STATUS_PARAMETER)[2] for status in statuses]:
        try:
            data = base64.b64decode(value)
        except ValueError:
            continue
        signature, payload = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if hmac.compare_digest(signature, _compute_signature(payload, message, key)):
            message.check_results = CheckResults.decode_json(payload)
            return


def _compute_signature(payload: bytes, message: ParsedMessage, key: bytes) -> bytes:
    # Not the subject, which a filter may tag, nor Date and Message-ID, which Postfix may add.
    fields = [message.sender_address, message.text]
    fields += [link.target for link in message.links]
    fields += [attachment.name for attachment in message.attachments]
    data = b"%d %b%b" % (len(payload), payload, "\0".join(fields).encode(errors="replace"))
    return hmac.digest(key, data, "sha256")[:_SIGNATURE_BYTES]
