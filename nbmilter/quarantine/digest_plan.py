"""Which mailboxes are due for a digest, and where each digest may be sent."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.postfix_commands import PostfixCommandError
from nbmilter.config.root import Settings
from nbmilter.storage import Store
from nbmilter.storage.preferences import DigestFrequency
from nbmilter.storage.quarantine.messages import MAX_ALIASES_PER_QUERY

# An hour less than the period, for the day on which daylight saving time begins.
_MIN_INTERVAL_SECONDS = {"daily": 23 * 3600, "weekly": (7 * 24 - 1) * 3600}


class PlannedDigest(NamedTuple):
    mailbox: str
    aliases: list[str]  # The addresses for which the mailbox has unnotified mail.
    destinations: list[str]  # Addresses that Postfix delivers within the site only.
    error: PostfixCommandError | None = None  # Why the destinations are unknown.


def plan_digests(
    settings: Settings, store: Store, scheduled_time: float, only: Sequence[str]
) -> list[PlannedDigest]:
    """Blocks. The mailboxes of `only` are selected whatever their digest frequency."""
    addresses = store.digests.list_due_recipients(scheduled_time, settings.digest.domains)
    if not addresses:
        return []
    resolver = load_alias_resolver(settings)
    aliases_by_mailbox = defaultdict(list)
    for address, mailbox in resolver.query_mailboxes(addresses).items():
        aliases_by_mailbox[mailbox].append(address)
    if only:
        mailboxes = aliases_by_mailbox.keys() & resolver.query_mailboxes(only).values()
    else:
        mailboxes = {
            mailbox
            for mailbox, preferences in store.preferences.get_preferences(
                aliases_by_mailbox
            ).items()
            if _is_due(store, mailbox, preferences.digest_frequency, scheduled_time)
        }
    digests = []
    for mailbox in sorted(mailboxes):
        aliases = aliases_by_mailbox[mailbox][:MAX_ALIASES_PER_QUERY]
        try:
            if destinations := resolver.list_local_addresses(mailbox):
                digests.append(PlannedDigest(mailbox, aliases, destinations))
        except PostfixCommandError as error:
            digests.append(PlannedDigest(mailbox, aliases, [], error))
    return digests


def select_digest_recipients(
    settings: Settings, store: Store, addresses: Collection[str]
) -> list[str]:
    """Return the `addresses` whose mailbox gets digests, and whose last did not fail. Blocks."""
    resolver = load_alias_resolver(settings)
    mailboxes = resolver.query_mailboxes(
        [name for name in addresses if name.rpartition("@")[2] in settings.digest.domains]
    )
    candidates = set(mailboxes.values()).difference(store.digests.list_failed_mailboxes())
    selected = set()
    for mailbox, preferences in store.preferences.get_preferences(candidates).items():
        with suppress(PostfixCommandError):
            if preferences.digest_frequency != "never" and resolver.list_local_addresses(mailbox):
                selected.add(mailbox)
    return [address for address, mailbox in mailboxes.items() if mailbox in selected]


def _is_due(store: Store, mailbox: str, frequency: DigestFrequency, scheduled_time: float) -> bool:
    if frequency not in _MIN_INTERVAL_SECONDS:
        return frequency != "never"
    # The absolute value, because the clock may have been set back.
    elapsed = abs(scheduled_time - store.digests.get_last_digest_time(mailbox))
    return elapsed >= _MIN_INTERVAL_SECONDS[frequency]
