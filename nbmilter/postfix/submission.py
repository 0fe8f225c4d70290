"""The services in master.cf on which users submit mail, and their milter for nbmilter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbmilter.config.root import Settings
from nbmilter.config.values import SocketAddress
from nbmilter.postfix.listeners import PostfixListener, read_listeners
from nbmilter.postfix.postconf import run_postconf

_SUBMISSION_PORTS = (465, 587)
_SUBMISSION_SYSLOG_NAME = re.compile(r"/(?:submissions?|smtps)$")


@dataclass(frozen=True)
class SubmissionService:
    name: str
    smtpd_milters: str  # The effective value.
    line: str = ""  # Its line in master.cf, without options. Empty if it is not there.
    options: dict[str, str] = field(default_factory=dict)  # Unexpanded.


def get_submission_milter_address(settings: Settings) -> SocketAddress | None:
    """Return the address of the listener that records outgoing mail, if there is one."""
    section = settings.milter or settings.submission
    return section.listen if section else None


def is_submission_listener(listener: PostfixListener) -> bool:
    return listener.address.port in _SUBMISSION_PORTS or bool(
        _SUBMISSION_SYSLOG_NAME.search(listener.parameters.get("syslog_name", ""))
    )


def read_submission_services(names: Sequence[str], smtpd_milters: str) -> list[SubmissionService]:
    """Return the services `names`, or else the local Postfix's. `smtpd_milters` is main.cf's."""
    listeners = {listener.name: listener for listener in read_listeners()}
    services = []
    for name in names or [name for name, each in listeners.items() if is_submission_listener(each)]:
        if listener := listeners.get(name):
            line = " ".join((run_postconf("-M", f"{name}/inet") or "").split()[:8])
            overrides = (run_postconf("-P", f"{name}/inet") or "").splitlines()
            pairs = (each.removeprefix(f"{name}/inet/").partition(" =") for each in overrides)
            options = {key: value.strip() for key, _, value in pairs}
            milters = listener.parameters.get("smtpd_milters", "")
            services.append(SubmissionService(name, milters, line, options))
        else:
            services.append(SubmissionService(name, smtpd_milters))
    return services
