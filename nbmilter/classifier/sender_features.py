"""Features of the sender, which tell wanted from unwanted mail where both read alike.

Each is repeated under several hashes. It then weighs as much as that many words, in fitting and in
scoring alike.
"""

import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.sender import Authentication, Sender
from nbmilter.mail.domains import get_organizational_domain
from nbmilter.mail.parser import ParsedMessage

REPEAT_COUNT = 12
MAX_SIGNERS = 2

type Fact = tuple[str, str]  # The kind and the text, as `explain` shows them.

_MULTIPLIERS = np.full(REPEAT_COUNT, 0x9E3779B1, np.uint32).cumprod(dtype=np.uint32)


def describe_sender(message: ParsedMessage, sender: Sender) -> list[Fact]:
    """Return the facts that need no check results."""
    label, _, suffix = sender.domain.partition(".")
    if not suffix:
        return []
    facts = [f"suffix {suffix}"]
    if sender.link_domains:
        is_linked = sender.domain in sender.link_domains
        facts.append("linked to" if is_linked else "not linked to")
    if "list-unsubscribe-post" in message.headers:
        facts.append("one-click unsubscribe")
    if label.encode(errors="replace") in message.text.encode(errors="replace").lower():
        facts.append("named in the text")
    return [("sender domain", fact) for fact in facts]


def describe_authentication(sender: Sender) -> list[Fact]:
    """Return the facts that only a message with check results has."""
    if (results := sender.results) is None:
        return []
    signers = {
        get_organizational_domain(result.domain)
        for result in results.dkim
        if result.outcome == "pass"
    }
    facts = [f"signed by {signer}" for signer in sorted(signers)[:MAX_SIGNERS]]
    # A DNS failure says nothing about the sender.
    if results.dmarc.outcome != "temperror":
        facts.append(f"dmarc {results.dmarc.outcome}")
    if signers:
        facts.append(f"dkim pass {'aligned' if sender.domain in signers else 'unaligned'}")
    elif all(result.outcome != "temperror" for result in results.dkim):
        facts.append("dkim fail" if results.dkim else "dkim none")
    if (spf := results.spf) and spf.outcome != "temperror":
        is_aligned = get_organizational_domain(spf.domain) == sender.domain
        facts.append(f"spf {spf.outcome} {'aligned' if is_aligned else 'unaligned'}")
    facts += [f"listed by {listing.list_name}" for listing in results.listings]
    named_facts = [("authentication", fact) for fact in facts]
    if (authentication := sender.source.authentication) is not Authentication.UNVERIFIED:
        proof = "authenticated" if authentication is Authentication.PASSED else "unauthenticated"
        named_facts.append((f"{proof} sender", sender.source_name))
    return named_facts


def hash_facts(facts: list[Fact], family: int) -> NDArray[np.uint32]:
    """Return REPEAT_COUNT features for each of `facts`, in order."""
    return np.frombuffer(b"".join([_hash_fact(fact, family) for fact in facts]), np.uint32)


@lru_cache(maxsize=4096)
def _hash_fact(fact: Fact, family: int) -> bytes:
    hashes = _MULTIPLIERS * np.uint32(zlib.crc32(" ".join(fact).encode(errors="replace")))
    # The lowest bit is set, since 0 marks an empty slot of the vocabulary.
    return (hashes >> np.uint32(2) | np.uint32(family | 1)).tobytes()
