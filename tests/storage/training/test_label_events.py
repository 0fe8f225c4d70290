from itertools import permutations

import pytest

from nbmilter.storage.training.label_events import select_effective_event
from nbmilter.storage.training.validation import LabelEventSummary


@pytest.mark.parametrize(
    ("history", "expected_index"),
    [
        (["ham import", "spam import"], 1),
        (["ham correction", "spam import"], 0),
        (["spam import", "spam correction", "spam correction"], 1),
        (["ham correction", "spam correction", "ham correction", "spam import"], 0),
    ],
)
def test_effective_event_is_oldest_with_label_of_newest_of_highest_rank(history, expected_index):
    events = [
        LabelEventSummary(index, "fingerprint", label, rank == "correction", is_sent=False)
        for index, (label, rank) in enumerate(map(str.split, history))
    ]
    assert {select_effective_event(order).id for order in permutations(events)} == {expected_index}
