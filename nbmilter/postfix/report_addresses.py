"""Generates the main.cf lines with which Postfix accepts the report addresses."""

import re

from nbmilter.config.root import Settings
from nbmilter.postfix.postconf import run_postconf

_RESTRICTION_CLASS = "nbmilter_reporters"
_AVAILABILITY_CHECK = "nbmilter_report_check"
_DEFERRAL = "451 4.3.0 The spam filter is unavailable. Please send this report later"
_BOUNCE = "error:5.3.0 The spam filter did not receive this report. Please send it again later"
# The main.cf lists that get an entry.
REPORT_PARAMETERS = frozendict(
    virtual_alias_maps="$nbmilter_report_aliases",
    transport_maps="$nbmilter_report_transport",
    smtpd_restriction_classes=_RESTRICTION_CLASS,
    smtpd_recipient_restrictions="check_recipient_access $nbmilter_report_access",
)


def build_report_parameters(settings: Settings, current_values: dict[str, str]) -> dict[str, str]:
    """`current_values` has main.cf's unexpanded values of the names in REPORT_PARAMETERS."""
    if not (addresses := settings.report_addresses.labels_by_address):
        return {}

    def format_table(value: str) -> str:
        entries = (f"{{ {address} = {value or address} }}" for address in addresses)
        return f"inline:{{ {', '.join(entries)} }}"

    parameters = {
        # An alias to itself makes an address a valid recipient in any class of domain.
        "nbmilter_report_aliases": format_table(""),
        "nbmilter_report_access": format_table(_RESTRICTION_CLASS),
        "nbmilter_report_transport": format_table(_BOUNCE),
        _AVAILABILITY_CHECK: "",  # Set for the submission services.
        _RESTRICTION_CLASS: (
            f"${_AVAILABILITY_CHECK} permit_sasl_authenticated, {_format_permit(settings)}reject"
        ),
    }
    for name, entry in REPORT_PARAMETERS.items():
        parameters[name] = _prepend_entry(entry, current_values.get(name, ""))
    return parameters


def build_report_options(milter_address: str, current_options: dict[str, str]) -> dict[str, str]:
    """Return the options with which a submission service defers reports while nbmilter is down.

    The service accepts other mail meanwhile, so a policy request tests the milter's socket.
    """
    options = {
        _AVAILABILITY_CHECK: f"check_policy_service {{ {milter_address}, timeout=5s, try_limit=1, "
        f"request_limit=1, {{ default_action = {_DEFERRAL} }} }}"
    }
    if (name := "smtpd_recipient_restrictions") in current_options:  # It hides main.cf's value.
        options[name] = _prepend_entry(REPORT_PARAMETERS[name], current_options[name])
    return options


def _prepend_entry(entry: str, value: str) -> str:
    return value if entry in value else ", ".join(filter(None, (entry, value)))


def remove_report_entries(value: str) -> str:
    """Return the main.cf list `value` without the entries of REPORT_PARAMETERS."""
    entries = "|".join(map(re.escape, REPORT_PARAMETERS.values()))
    return re.sub(rf"(?<![^\s,])(?:{entries})(?:[\s,]+|$)", "", value)


def read_report_parameters() -> dict[str, str]:
    return {name: run_postconf("-h", name) or "" for name in REPORT_PARAMETERS}


def format_report_lines(settings: Settings, current_values: dict[str, str]) -> list[str]:
    if not (parameters := build_report_parameters(settings, current_values)):
        return []
    return [
        "# Report addresses. Postfix accepts them only from your users, for nbmilter to take.",
        "# A report that bypasses nbmilter, as by sendmail, returns to its sender.",
        "# If a parameter is set already, keep your entries after nbmilter's.",
        *(f"{name} = {value}".rstrip() for name, value in parameters.items()),
    ]


def _format_permit(settings: Settings) -> str:
    if settings.internal_networks is None:
        return "permit_mynetworks, "
    rules = ", ".join(f"{{ {network} OK }}" for network in settings.internal_networks)
    return f"check_client_access cidr:{{ {rules} }}, " if rules else ""
