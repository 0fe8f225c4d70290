"""`digest`."""

from nbmilter.storage import open_store
from tests.support.quarantine import SALES, quarantine_message


def test_digest_reports_missing_settings_and_failures(site):
    site.configure(digest={"sender": "quarantine@example.org"})
    assert "Set digest.domains, http.base_url" in site.run("digest", check=False).stderr
    site.configure(digest={"domains": "example.org"}, http={"base_url": "https://example.org"})
    quarantine_message(open_store(site.settings))
    process = site.run("digest", check=False)
    assert (
        process.returncode == 1
        and process.stdout.startswith(SALES)
        and "1 digest failed" in process.stderr
    )
