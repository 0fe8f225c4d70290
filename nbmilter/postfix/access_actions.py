"""Finds the access(5) actions that Postfix ignores on a listener with smtpd_proxy_filter.

They are stored in the queue file, and such a listener writes none.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nbmilter.config.postfix_syntax import split_list, strip_braces
from nbmilter.postfix.lookup_tables import UnlistableTableError, list_table_values

QUEUE_ACTIONS = ("DISCARD", "HOLD", "REDIRECT", "FILTER", "BCC")
_STAGES = ("client", "helo", "sender", "relay", "recipient", "data", "end_of_data")
_USE_MILTER_FIX = (
    "Use the milter, which keeps these actions: replace the `proxy:` section of the settings with "
    "`milter: {}`, restart nbmilter, and replace the proxy's lines in master.cf with those from "
    "`nbmilter postfix-config`."
)


class AccessLookup(NamedTuple):
    """An access table or a policy service that returns, or may return, one of QUEUE_ACTIONS."""

    name: str  # As in main.cf, such as hash:/etc/postfix/access or inet:127.0.0.1:10023.
    parameter: str  # The restriction list or restriction class that names it.
    actions: tuple[str, ...]  # Empty if its results are unknown.
    unknown_reason: str = ""

    def describe(self) -> str:
        subject = f"{self.name} in {self.parameter}"
        consequence = "which Postfix ignores on a listener with smtpd_proxy_filter"
        if self.actions:
            return f"{subject} returns {', '.join(self.actions)}, {consequence}"
        actions = ", ".join(QUEUE_ACTIONS)
        return f"{subject} may return {actions}, {consequence} ({self.unknown_reason})"


def find_queue_actions(
    parameters: dict[str, str], ignored_names: Collection[str] = ()
) -> list[AccessLookup]:
    """Return the lookups that a listener with `parameters` needs a queue file for, each once.

    Restriction classes are followed, whether a restriction list or a table's value names them.
    """
    unvisited_classes = set(split_list(parameters.get("smtpd_restriction_classes", "")))
    pending_parameters = [f"smtpd_{stage}_restrictions" for stage in _STAGES]
    visited_names, lookups = set(), []

    def follow_classes(words: list[str]) -> None:
        pending_parameters.extend(sorted(unvisited_classes.intersection(words)))
        unvisited_classes.difference_update(words)

    while pending_parameters:
        parameter = pending_parameters.pop(0)
        words = split_list(parameters.get(parameter, ""))
        follow_classes(words)
        for name, is_policy_service in _find_lookup_names(words):
            if name in visited_names:
                continue
            visited_names.add(name)
            try:
                if is_policy_service:
                    raise UnlistableTableError("a policy service's answers cannot be listed")
                values = [split_list(value) for value in set(list_table_values(name))]
            except UnlistableTableError as error:
                lookups.append(AccessLookup(name, parameter, (), str(error)))
                follow_classes(list(unvisited_classes))  # Its results may name any class.
                continue
            follow_classes([word for value in values for word in value])
            first_words = {value[0].upper() for value in values if value}
            if actions := tuple(action for action in QUEUE_ACTIONS if action in first_words):
                lookups.append(AccessLookup(name, parameter, actions))
            elif any("$" in word for word in first_words):
                lookups.append(AccessLookup(name, parameter, (), "an action is a $ substitution"))
    return [lookup for lookup in lookups if lookup.name not in ignored_names]


def describe_fix(lookups: list[AccessLookup]) -> str:
    if any(lookup.actions for lookup in lookups):
        return _USE_MILTER_FIX
    names = " and ".join(lookup.name for lookup in lookups)
    return (
        f"{_USE_MILTER_FIX} Or, if you know that none of these actions is returned, add {names} to "
        "`proxy.ignore_access_lookups`."
    )


def _find_lookup_names(words: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each table or policy service in a restriction list, and whether it is a service."""
    for previous_word, word in zip(["", *words], words, strict=False):
        # Options may follow the name inside braces. A table needs no check_*_access before it.
        name = next(iter(split_list(strip_braces(word))), "")
        if ":" in name:
            yield name, previous_word.lower() == "check_policy_service"
