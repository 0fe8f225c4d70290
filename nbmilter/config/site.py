"""The effective `domains` and `internal_networks`: from the settings, or else from Postfix."""

import re
from dataclasses import dataclass

from nbmilter.config.match_lists import MatchList, Patterns
from nbmilter.config.postfix_commands import (
    PostfixCommandError,
    parse_postconf_output,
    run_postfix_command,
)
from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings

# What a `mynetworks` that can't be read is assumed to contain.
PRIVATE_NETWORKS = "127.0.0.1 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 [::1] [fc00::]/7"
_DOMAIN_PARAMETERS = (
    "mydestination",
    "virtual_alias_domains",
    "virtual_mailbox_domains",
    "relay_domains",
)
_PARAMETERS = (
    *_DOMAIN_PARAMETERS,
    "mynetworks",
    "parent_domain_matches_subdomains",
    "smtpd_relay_restrictions",
    "smtpd_sasl_auth_enable",
)


@dataclass(frozen=True)
class SiteDefinition:
    domains: list[MatchList]  # A domain is the site's own if any of these matches it.
    internal_networks: MatchList
    # Whether Postfix accepts an outside recipient from an external client only after a SASL login.
    relays_after_login: bool
    errors: list[str]  # What could not be read from Postfix.
    has_assumed_networks: bool = False  # Whether `internal_networks` has PRIVATE_NETWORKS.


def load_site_definition(settings: Settings) -> SiteDefinition:
    """Blocks while it runs `postconf` and `postmap`. A failure is reported in `errors`."""
    parameters, errors = {}, []
    if settings.domains is None or settings.internal_networks is None:
        try:
            parameters = read_postfix_parameters(settings, _PARAMETERS)
        except PostfixCommandError as error:
            if settings.internal_networks != ():
                errors.append(str(error))
    subdomain_parameters = split_list(parameters.get("parent_domain_matches_subdomains", ""))
    has_assumed_networks = False
    if settings.internal_networks is None:
        networks = MatchList.parse(parameters.get("mynetworks", PRIVATE_NETWORKS))
        has_assumed_networks = "mynetworks" not in parameters or bool(networks.errors)
        if networks.errors:
            errors += networks.errors
            networks.patterns = [patterns for patterns in networks.patterns if not patterns.error]
            networks.patterns += MatchList.parse(PRIVATE_NETWORKS).patterns
    else:
        networks = MatchList(
            [Patterns(networks=[network.range for network in settings.internal_networks])]
        )
    if settings.domains is not None:
        domains = [
            MatchList([Patterns(names=set(map(str, settings.domains)))], matches_subdomains=True)
        ]
    elif parameters:
        domains = [
            MatchList.parse(
                parameters[name],
                matches_subdomains=name == "relay_domains" and name in subdomain_parameters,
            )
            for name in _DOMAIN_PARAMETERS
        ]
        errors += [error for match_list in domains for error in match_list.errors]
    else:
        domains = [MatchList([Patterns(unlisted_source="domains", error="not set")])]
    relays_after_login = (
        settings.domains is None
        and parameters.get("smtpd_sasl_auth_enable", "").lower() == "yes"
        and _permits_only_trusted_clients(parameters["smtpd_relay_restrictions"])
    )
    return SiteDefinition(domains, networks, relays_after_login, errors, has_assumed_networks)


def _permits_only_trusted_clients(relay_restrictions: str) -> bool:
    for restriction in split_list(relay_restrictions):
        if restriction in ("defer_unauth_destination", "reject_unauth_destination"):
            return True
        if restriction not in ("permit_mynetworks", "permit_sasl_authenticated"):
            break
    return False


def read_postfix_parameters(settings: Settings, names: tuple[str, ...]) -> dict[str, str]:
    """Return the expanded values in the connected Postfix. Raises PostfixCommandError."""
    directory = _find_config_directory(settings)
    output = run_postfix_command("postconf", "-c", directory, "-x", *names)
    values = parse_postconf_output(output)
    return {name: values.get(name, "") for name in names}


def _find_config_directory(settings: Settings) -> str:
    """Find the local Postfix instance that is connected to nbmilter.

    Any other, such as a null client for cron mail, would give wrong domains and networks.
    """
    endpoints = []
    if (proxy := settings.effective_proxy) and proxy.upstream.is_loopback:
        endpoints.append(rf"(?m:^(?:\S+:)?{proxy.upstream.port}\s+inet\b)")
    if proxy and (socket_path := proxy.effective_upstream_socket):
        endpoints.append(rf"(?m:^{re.escape(socket_path.name)}\s+unix\b)")
    if (milter := settings.milter) and milter.listen.path:
        endpoints.append(rf"[/:]{re.escape(milter.listen.path.rpartition('/')[2])}\b")
    elif milter and (milter.listen.is_loopback or milter.upstream.is_loopback):
        endpoints.append(rf"inet:\S+:{milter.listen.port}\b")
    if not endpoints:
        raise PostfixCommandError("Postfix runs on another host")
    names = "config_directory", "multi_instance_directories"
    for directory in split_list(run_postfix_command("postconf", "-xh", *names)):
        for option in ("-xM", "-xn"):
            output = run_postfix_command("postconf", "-c", directory, option)
            if re.search("|".join(endpoints), output):
                return directory
    raise PostfixCommandError("no Postfix instance on this host is connected to nbmilter")
