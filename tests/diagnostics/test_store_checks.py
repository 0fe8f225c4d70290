import json

from nbmilter.diagnostics.store_checks import check_store_and_model

ZEROED_BYTES = 64 * 1024


def get_store_findings(site):
    rows = map(json.loads, site.run("doctor", "--json", check=False).stdout.splitlines())
    return [row for row in rows if row["topic"] == "store"]


def test_doctor_reports_a_zeroed_range_anywhere_in_the_store(site):
    site.train(ham_count=150, spam_count=150)
    assert [row["level"] for row in get_store_findings(site)] == ["ok"]
    path = site.state_dir / "store.sqlite"
    original = path.read_bytes()
    assert len(original) > 4 * ZEROED_BYTES

    def zero_range(offset):
        path.write_bytes(
            original[:offset] + bytes(ZEROED_BYTES) + original[offset + ZEROED_BYTES :]
        )

    zero_range(len(original) - 2 * ZEROED_BYTES)
    (finding,) = get_store_findings(site)
    assert finding["level"] == "problem"
    assert "nbmilter restore" in finding["fix"]
    for offset in range(0, len(original) - ZEROED_BYTES, ZEROED_BYTES):
        zero_range(offset)
        assert [each.level for each in check_store_and_model(site.settings)] == ["problem"], offset
