"""`compare`."""

import time

from nbmilter.storage import open_store
from tests.support.quarantine import make_journal_entry


def test_compare_counts_verdicts_and_lists_disagreements(site):
    pairs = [("ham", "ham")] * 5 + [("unsure", "spam"), ("spam", "ham"), ("spam", "spam")]
    rows = [
        make_journal_entry(score=1.0, verdict=a, other_verdict=b, subject=f"{a}-{b}")
        for a, b in pairs
    ]
    old_entry = make_journal_entry(
        time=time.time() - 8 * 86400, score=6.0, verdict="spam", other_verdict="ham"
    )
    open_store(site.settings).journal.append_entries([old_entry, *rows])
    (result,) = site.run_json("compare")
    assert [row["subject"] for row in result.pop("disagreements")] == ["spam-ham", "unsure-spam"]
    del result["since"]
    assert result == {"both_ham": 5, "both_spam": 1, "only_nbmilter_spam": 1, "only_other_spam": 1}
    text = site.run("compare").stdout
    assert "62.50%" in text and "unsure-spam" in text
