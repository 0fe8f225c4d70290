"""Digests through a real Postfix, which could route them through nbmilter again."""

import pytest

from tests.support.basics import require_program
from tests.support.deployment import start_deployment
from tests.support.mail import DOMAIN, get_header_values, make_gtube

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("placement", ["milter", "before-queue"])
def test_digest_bypasses_the_filter(placement, tmp_path):
    require_program("postfix", root=True)
    sender = f"quarantine@{DOMAIN}"
    settings = {
        "deny": [sender],  # A digest that was scored would be quarantined.
        "http": {"base_url": "https://mail.example.org"},
        "digest": {"sender": sender, "domains": [DOMAIN], "times": []},
    }
    with start_deployment(placement, tmp_path, **settings) as deployment:
        deployment.send(make_gtube())
        deployment.site.run("digest")
        (digest,) = deployment.pop_delivered()
        assert get_header_values(digest, "Subject") == ["1 message held as spam"]
        assert len(deployment.list_quarantined()) == 1


def test_summary_reaches_postmaster_with_no_settings(tmp_path, monkeypatch):
    require_program("postfix", root=True)
    with start_deployment("milter", tmp_path) as deployment:
        monkeypatch.setenv("MAIL_CONFIG", str(deployment.postfix.config_dir))
        deployment.send(make_gtube())
        deployment.site.run("digest", "--summary")
        (summary,) = deployment.pop_delivered()
        assert get_header_values(summary, "Delivered-To") == [f"postmaster@{DOMAIN}"]
        assert get_header_values(summary, "Subject") == ["Summary: 1 message held as spam"]


def test_forwarder_is_in_the_summary_and_gets_no_link(tmp_path, monkeypatch):
    require_program("postfix", root=True)
    forwarder = f"away@{DOMAIN}"
    settings = {
        "main_cf": f"virtual_alias_maps = inline:{{ {forwarder}=away@outside.test }}\n",
        "http": {"base_url": "https://mail.example.org"},
        "digest": {"sender": f"quarantine@{DOMAIN}", "domains": [DOMAIN]},
    }
    with start_deployment("milter", tmp_path, **settings) as deployment:
        monkeypatch.setenv("MAIL_CONFIG", str(deployment.postfix.config_dir))
        deployment.send(make_gtube(), [f"<{forwarder}>", f"<erin@{DOMAIN}>"])
        assert "forwarded outside" in deployment.site.run("digest", forwarder, check=False).stdout
        deployment.site.run("digest", "--summary")
        (summary,) = deployment.pop_delivered()
        assert forwarder.encode() in summary and b"erin@" not in summary
        assert "outside.test" not in deployment.postfix.read_log()
