"""Explains the score that a journal entry got on arrival, by naming its stored feature hashes."""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import NamedTuple, cast

import numpy as np
import sqlalchemy as sql

from nbmilter.checks.authentication_results import describe_results
from nbmilter.classifier.analysis import decode_analysis
from nbmilter.classifier.explanation import FeatureContribution
from nbmilter.classifier.features import FEATURE_DTYPE, FeatureName, extract_feature_names
from nbmilter.classifier.strongest_features import unpack_feature_weights
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.storage import Store
from nbmilter.storage.journal.lookup import JournalMessage
from nbmilter.storage.journal.records import ScoreDetails
from nbmilter.storage.schema import label_events
from nbmilter.storage.training.sample_content import SampleContentRepository

MAX_SEARCHED_SAMPLES = 20_000
_UNKNOWN_NAME = FeatureName("other", "features whose text is not stored")


class ArrivalExplanation(NamedTuple):
    details: ScoreDetails | None  # None if the entry was not scored, or has no stored details.
    contributions: list[FeatureContribution]  # Strongest first.
    check_summary: str  # The results of SPF, DKIM and DMARC.

    @property
    def remainder(self) -> float:
        """The log odds from the bias and from all features that are not in `contributions`."""
        log_odds = self.details.log_odds if self.details else 0.0
        return log_odds - sum(contribution.weight for contribution in self.contributions)


def explain_arrival(
    store: Store, message: JournalMessage, verifier: str | None
) -> ArrivalExplanation:
    entry = message.entry
    results = CheckResults.decode_json(entry.check_results) if entry.check_results else None
    check_summary = describe_results(results) if results else ""
    if not entry.score_details:
        return ArrivalExplanation(None, [], check_summary)
    details = ScoreDetails.decode(entry.score_details)
    weights = unpack_feature_weights(details.features)
    if message.content is None:
        headers = {"subject": [entry.subject], "from": [entry.format_author()]}
        parsed = ParsedMessage(
            headers, entry.subject, entry.message_id, entry.from_name, entry.from_address
        )
    else:
        parsed = parse_message(message.content)
    parsed.check_results = results
    names = extract_feature_names(parsed, verifier)
    # A feature has a weight only if a training sample has it, so the samples name the rest.
    for sample in _find_samples(store, weights.keys() - names.keys(), verifier):
        for feature, name in extract_feature_names(sample, verifier).items():
            # A byte n-gram may be part of another word in the sample.
            names.setdefault(feature, name._replace(word="") if name.kind == "letters" else name)
    totals: defaultdict[tuple[str, str], float] = defaultdict(float)
    for feature, weight in weights.items():
        kind, text, word = names.get(feature, _UNKNOWN_NAME)
        totals[(word, "word") if word else (text, kind)] += weight * details.scale
    contributions = [FeatureContribution(*key, total) for key, total in totals.items()]
    contributions.sort(key=lambda contribution: (-abs(contribution.weight), contribution.text))
    return ArrivalExplanation(details, contributions, check_summary)


def _find_samples(
    store: Store, features: Collection[int], verifier: str | None
) -> Iterator[ParsedMessage]:
    """Yield training samples that together have `features`, at most one for each feature."""
    if not features:
        return
    repository, fingerprints = SampleContentRepository(store.database), []
    missing = np.fromiter(features, FEATURE_DTYPE)
    columns = label_events.c
    query = sql.select(columns.identity).where(columns.state == "accepted")
    with store.database.connect() as connection:
        newest = connection.scalars(
            query.order_by(columns.id.desc()).limit(MAX_SEARCHED_SAMPLES)
        ).all()
    with closing(
        cast(Generator[tuple[str, bytes]], repository.iter_cached_features(newest, verifier))
    ) as rows:
        for fingerprint, data in rows:
            present, _ = decode_analysis(data)
            is_missing = present.searchsorted(missing) == present.searchsorted(missing, "right")
            if not is_missing.all():
                fingerprints.append(fingerprint)
                if not len(missing := missing[is_missing]):
                    break
    yield from repository.read_parsed_messages(fingerprints).values()
