"""Access actions that smtpd_proxy_filter cancels are detected, and other placements keep them."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from nbmilter.postfix.access_actions import find_queue_actions
from nbmilter.postfix.listeners import read_listeners
from tests.support.basics import wait_until
from tests.support.deployment import start_deployment
from tests.support.mail import RECIPIENT, get_header_values, make_ham
from tests.support.postfix import Postfix

SENDER_ACTIONS = {
    "discard@client.test": "DISCARD",
    "redirect@client.test": "REDIRECT redirected@example.test",
    "bcc@client.test": "BCC copy@example.test",
    "filter@client.test": "FILTER discard:selected-by-filter",
    "hold@client.test": "HOLD",
}
INLINE_TABLE = "inline:{" + ",".join(f"{{{k}={v}}}" for k, v in SENDER_ACTIONS.items()) + "}"
MAIN_CF = f"smtpd_sender_restrictions = check_sender_access {INLINE_TABLE}\n"
ALL_ACTIONS = "returns DISCARD, HOLD, REDIRECT, FILTER, BCC"


@pytest.fixture
def postfix(monkeypatch):
    """The configuration of a Postfix that is not started."""
    instance = Postfix()
    monkeypatch.setenv("MAIL_CONFIG", str(instance.config_dir))
    yield instance
    shutil.rmtree(instance.root)


def get_mailboxes(mx):
    return sorted(get_header_values(message, "Delivered-To")[0] for message in mx.pop_delivered())


def test_doctor_reports_the_actions_that_the_proxy_cancels(tmp_path, monkeypatch):
    with start_deployment("before-queue", tmp_path, main_cf=MAIN_CF) as mx:
        for sender in SENDER_ACTIONS:
            assert mx.send(make_ham(), sender=f"<{sender}>") == 250
        assert get_mailboxes(mx) == [RECIPIENT] * len(SENDER_ACTIONS)
        monkeypatch.setenv("MAIL_CONFIG", str(mx.postfix.config_dir))
        result = mx.site.run("doctor", "--json", check=False)
    rows = map(json.loads, result.stdout.splitlines())
    (problem,) = (row for row in rows if row["level"] == "problem")
    assert result.returncode == 1
    assert ALL_ACTIONS in problem["text"]
    assert "`milter: {}`" in problem["fix"]


def test_postfix_config_refuses_the_proxy_and_accepts_its_suggestion(postfix, site):
    postfix.configure(MAIN_CF, "")
    result = site.run("postfix-config", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert ALL_ACTIONS in result.stderr
    site.configure(proxy=None, **yaml.safe_load(re.search(r"`(milter: .*?)`", result.stderr)[1]))
    assert "smtpd_milters" in site.run("postfix-config").stdout


@pytest.mark.parametrize("placement", ["milter", "after-queue", "front"])
def test_other_placements_keep_every_action(placement, tmp_path):
    with start_deployment(placement, tmp_path, main_cf=MAIN_CF) as mx:
        for name, expected_mailboxes in (
            ("discard", []),
            ("redirect", ["redirected@example.test"]),
            ("bcc", sorted(["copy@example.test", RECIPIENT])),
            ("filter", []),
        ):
            assert mx.send(make_ham(), sender=f"<{name}@client.test>") == 250
            assert get_mailboxes(mx) == expected_mailboxes, name
        wait_until(
            lambda: "sent (selected-by-filter)" in mx.postfix.read_log(), "the FILTER transport"
        )
        assert mx.send(make_ham(), sender="<hold@client.test>") == 250
        assert json.loads(mx.postfix.run("postqueue", "-j"))["queue_name"] == "hold"


@pytest.mark.parametrize(
    ("restriction", "name"),
    [
        ("check_policy_service unix:private/policy", "unix:private/policy"),
        ("check_policy_service { unix:private/policy, timeout=9s }", "unix:private/policy"),
        ("check_sender_access proxy:pgsql:/missing.cf", "proxy:pgsql:/missing.cf"),
        ("check_sender_access hash:/missing", "hash:/missing"),
        ("check_sender_access regexp:/missing", "regexp:/missing"),
    ],
)
def test_unlistable_lookup_is_refused_until_it_is_ignored(restriction, name, postfix, site):
    postfix.configure(f"smtpd_recipient_restrictions = {restriction}\n", "")
    result = site.run("postfix-config", check=False)
    assert result.returncode == 1
    assert f"add {name} to `proxy.ignore_access_lookups`" in result.stderr
    site.configure(proxy={"ignore_access_lookups": [name]})
    assert "smtpd_proxy_filter" in site.run("postfix-config").stdout


def find_actions(postfix, main_cf, master_cf="smtp inet n - n - - smtpd\n"):
    postfix.configure(main_cf, master_cf)
    (listener,) = read_listeners()
    return [lookup.actions for lookup in find_queue_actions(listener.parameters)]


@pytest.mark.parametrize(
    ("table_type", "content", "expected"),
    [
        ("hash", "a.test hold for review\nb.test OK\n", [("HOLD",)]),
        ("btree", "a.test\n  DISCARD\n", [("DISCARD",)]),
        ("texthash", "# a.test HOLD\nhold REJECT HOLD it\nb.test PREPEND X-A: b\n", []),
        ("cidr", "if 192.0.2.0/24\n! 192.0.2.1 FILTER a:b\nendif\n", [("FILTER",)]),
        ("cidr", "192.0.2.0/24 REJECT\n", []),
        ("regexp", "if /a/\n/b c\\/ d/i\n# comment\n  BCC a@b.test\nendif\n", [("BCC",)]),
        ("regexp", "!~a/b~!/c d/ REDIRECT a@b.test\n", [("REDIRECT",)]),
        ("regexp", "/a HOLD b/ REJECT $1\n", []),
        ("regexp", "/^(.*)@/ ${1}\n", [()]),
    ],
)
def test_table_files_are_listed(table_type, content, expected, postfix):
    path = postfix.root / "access"
    path.write_text(content)
    if table_type in ("hash", "btree"):
        subprocess.run(["/usr/sbin/postmap", f"{table_type}:{path}"], check=True)
    main_cf = f"smtpd_client_restrictions = check_client_access {table_type}:{path}\n"
    assert find_actions(postfix, main_cf) == expected


@pytest.mark.parametrize(
    ("restrictions", "expected"),
    [
        ("static:HOLD", [("HOLD",)]),
        ("check_sender_access static:{ DISCARD all of it }", [("DISCARD",)]),
        ("check_sender_access regexp:{ {/a{2}, b$$/ HOLD}, {/c/ OK} }", [("HOLD",)]),
        ("check_sender_access randmap:{OK, {BCC a@b.test}}", [("BCC",)]),
        ("check_sender_access pipemap:{static:HOLD, static:OK}", []),
        ("check_sender_access unionmap:{fail:x, static:HOLD}", [("HOLD",)]),
        ("permit_mynetworks, reject_rbl_client list.test=127.0.0.2", []),
        ("outer", [("HOLD",)]),
        ("check_sender_access inline:{a.test=outer}", [("HOLD",)]),
    ],
)
def test_restriction_syntax_and_classes_are_followed(restrictions, expected, postfix):
    main_cf = f"""\
smtpd_restriction_classes = outer, inner
outer = inner
inner = check_client_access static:HOLD, outer
smtpd_end_of_data_restrictions = {restrictions}
"""
    assert find_actions(postfix, main_cf) == expected


@pytest.mark.parametrize(
    ("master_cf", "expected"),
    [
        ("smtp inet n - n - - smtpd -o smtpd_helo_restrictions=\n", []),
        ("smtp inet n - n - - smtpd -o custom=static:DISCARD\n", [("DISCARD",)]),
        (
            "smtp inet n - n - 1 postscreen\nsmtpd pass - - n - - smtpd -o custom=static:DISCARD\n",
            [("DISCARD",)],
        ),
    ],
)
def test_master_cf_options_override_main_cf(master_cf, expected, postfix):
    main_cf = "custom = static:HOLD\nsmtpd_helo_restrictions = $custom\n"
    assert find_actions(postfix, main_cf, master_cf) == expected
