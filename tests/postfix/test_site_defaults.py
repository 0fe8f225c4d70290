"""`domains` and `internal_networks`, read with the real postconf and postmap."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from nbmilter.config.loader import SettingsError, load_settings
from nbmilter.config.site import load_site_definition
from nbmilter.diagnostics.site_checks import check_site_definition
from nbmilter.filtering import directions
from nbmilter.filtering.directions import Direction, DirectionResolver
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from scripts.references import ROOT
from tests.support.basics import require_program

INBOUND, OUTGOING, UNKNOWN = Direction.INBOUND, Direction.OUTGOING, Direction.UNKNOWN
INTERNAL_CLIENT, EXTERNAL_CLIENT = "198.51.100.7", "203.0.113.9"
BASE_MAIN_CF = {
    "compatibility_level": "3.6",
    "myhostname": "mx.own.test",
    "mydestination": "$myhostname, $mydomain",
    "mynetworks": "198.51.100.0/24",
}
REINJECTION_SERVICE = "127.0.0.1:10026 inet n - n - - smtpd\n"


def write_postfix_config(directory, master_cf=REINJECTION_SERVICE, **parameters):
    directory.mkdir(exist_ok=True)
    main_cf = "".join(f"{name} = {value}\n" for name, value in (BASE_MAIN_CF | parameters).items())
    for name, text in (("main.cf", main_cf), ("master.cf", master_cf)):
        (directory / name).write_text(text)
        os.utime(directory / name, (0, 0))  # Postfix waits for a file that was just modified.


@pytest.fixture(autouse=True)
def config_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MAIL_CONFIG", str(tmp_path))
    write_postfix_config(tmp_path)
    return tmp_path


def parse_settings(text=""):
    path = Path(os.environ["MAIL_CONFIG"], "nbmilter.yaml")
    path.write_text(text)
    return load_settings(path)


async def resolve_direction(resolver, settings, recipient, client=INTERNAL_CLIENT):
    path = EnvelopeAddress.parse(f"<{recipient}>")
    envelope = Envelope(EnvelopeAddress.parse("<>"), [path], Client(client))
    return (await resolver.resolve_directions(envelope, settings)).get(path, INBOUND)


def assert_directions(expected, settings_text=""):
    """A key of `expected` is a recipient, or a recipient and a client."""

    async def resolve_all():
        resolver, settings = DirectionResolver(), parse_settings(settings_text)
        return {
            key: await resolve_direction(resolver, settings, *key.split(" from "))
            for key in expected
        }

    assert asyncio.run(resolve_all()) == expected


def test_domains_come_from_variables_files_and_tables(tmp_path):
    (tmp_path / "domains").write_text("# A comment.test\nfile.test, bücher.test\n")
    (tmp_path / "virtual").write_text("hash.test anything\nuser@alias.test other@own.test\n")
    (tmp_path / "patterns").write_text("/^regexp[0-9]\\.test$/ ok\n")
    subprocess.run(["/usr/sbin/postmap", f"hash:{tmp_path}/virtual"], check=True)
    write_postfix_config(
        tmp_path,
        virtual_mailbox_domains="$config_directory/domains .dotted.test",
        virtual_alias_maps=f"proxy:hash:{tmp_path}/virtual, regexp:{tmp_path}/patterns",
        relay_domains="!partner.relay.test relay.test",
    )
    own_domains = "own.test MX.Own.Test. file.test xn--bcher-kva.test bücher.test hash.test"
    own_domains += " regexp1.test relay.test sub.relay.test sub.dotted.test"
    other_domains = "other.test sub.own.test alias.test comment.test partner.relay.test dotted.test"
    assert_directions(
        {f"a@{domain}": INBOUND for domain in own_domains.split()}
        | {f"a@{domain}": OUTGOING for domain in other_domains.split()}
    )


def test_recipient_without_qualified_domain_is_filtered():
    recipients = ["postmaster", "a@mx", "a@[198.51.100.1]", '"a@own.test"', "a@own.test(x.y)"]
    assert_directions(dict.fromkeys([*recipients, "a%other.test@own.test"], INBOUND))


def test_networks_come_from_literals_files_and_tables(tmp_path):
    (tmp_path / "networks").write_text("192.0.2.0/28\n")
    (tmp_path / "cidr").write_text("192.0.2.128/25 OK\n")
    networks = f"!192.0.2.1 {tmp_path}/networks [2001:db8::]/32 cidr:{tmp_path}/cidr"
    write_postfix_config(tmp_path, mynetworks=networks)
    internal_clients = ["192.0.2.2", "2001:db8::1", "192.0.2.200"]
    assert_directions(
        {f"a@other.test from {client}": OUTGOING for client in internal_clients}
        | {f"a@other.test from {client}": INBOUND for client in ("192.0.2.1", "192.0.2.20")}
    )


def test_default_mynetworks_does_not_exempt_own_domains(tmp_path):
    write_postfix_config(tmp_path, mynetworks_style="subnet", inet_interfaces="127.0.0.1")
    subprocess.run(["/usr/sbin/postconf", "-X", "mynetworks"], check=True)
    os.utime(tmp_path / "main.cf", (0, 0))
    assert_directions(
        {"a@other.test from 127.0.0.9": OUTGOING, "a@own.test from 127.0.0.9": INBOUND}
    )


def test_unreadable_domain_table_gives_unknown_direction(tmp_path, caplog):
    write_postfix_config(tmp_path, virtual_mailbox_domains=f"regexp:{tmp_path}/missing")
    assert_directions(
        {
            "a@own.test": INBOUND,
            "a@other.test": UNKNOWN,
            f"a@other.test from {EXTERNAL_CLIENT}": INBOUND,
        }
    )
    assert f"regexp:{tmp_path}/missing" in caplog.text
    assert_directions({"a@sub.own.test": INBOUND, "a@other.test": OUTGOING}, "domains: [own.test]")


@pytest.mark.parametrize(
    "settings_text",
    ["proxy: {upstream: '192.0.2.25:10026'}\n", "proxy: {upstream: 10027}\n", "milter:\n"],
)
def test_unrelated_local_postfix_is_ignored(settings_text):
    assert load_site_definition(parse_settings(settings_text)).errors
    expected = {"a@other.test from 10.0.0.1": UNKNOWN, "a@other.test": INBOUND}
    assert_directions(expected, settings_text)
    expected["a@other.test from 10.0.0.1"] = OUTGOING
    assert_directions(expected, f"{settings_text}domains: own.test")
    settings_text += "internal_networks: []"
    assert load_site_definition(parse_settings(settings_text)).errors == []
    assert_directions(dict.fromkeys(expected, INBOUND), settings_text)


def test_secondary_instance_is_found(tmp_path):
    second = tmp_path / "second"
    write_postfix_config(tmp_path, "", multi_instance_directories=second)
    write_postfix_config(second, "", mydestination="second.test", smtpd_milters="inet:[::1]:8891")
    assert_directions({"a@second.test": INBOUND, "a@own.test": OUTGOING}, "milter:")


@pytest.mark.parametrize(
    ("permit", "expected"), [("permit_sasl_authenticated", OUTGOING), ("permit_mx_backup", INBOUND)]
)
def test_relaying_after_login_is_outgoing(tmp_path, permit, expected):
    restrictions = f"permit_mynetworks, {permit}, reject_unauth_destination"
    write_postfix_config(
        tmp_path, smtpd_sasl_auth_enable="yes", smtpd_relay_restrictions=restrictions
    )
    assert_directions(
        {
            f"a@other.test from {EXTERNAL_CLIENT}": expected,
            f"a@own.test from {EXTERNAL_CLIENT}": INBOUND,
        }
    )


def test_new_postfix_domain_applies_without_reload(tmp_path, monkeypatch):
    async def resolve_twice():
        resolver, settings = DirectionResolver(), parse_settings()
        before = await resolve_direction(resolver, settings, "a@new.test")
        write_postfix_config(tmp_path, relay_domains="new.test")
        monkeypatch.setattr(directions, "REFRESH_SECONDS", 0)
        return before, await resolve_direction(resolver, settings, "a@new.test")

    assert asyncio.run(resolve_twice()) == (OUTGOING, INBOUND)


def test_address_in_domains_is_refused():
    with pytest.raises(SettingsError, match="write a domain"):
        parse_settings("domains: [a@own.test]")


def expand_system_calls(name):
    """Return the system calls in a systemd filter set such as `@privileged`."""
    if not name.startswith("@"):
        return {name}
    lines = subprocess.check_output(
        [require_program("systemd-analyze"), "syscall-filter", name], text=True
    )
    members = re.findall(r"(?m)^ +(@?[\w-]+)$", lines)
    return set().union(*map(expand_system_calls, members))


def test_systemd_unit_permits_postconf_and_postmap(monkeypatch):
    monkeypatch.delenv("MAIL_CONFIG")
    script = "/usr/sbin/postconf -dx mynetworks && /usr/sbin/postmap -s inline:{own.test=ok}"
    command = [require_program("strace"), "-f", "-u", "nobody", "sh", "-c", script]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    unit = (ROOT / "systemd/nbmilter.service").read_text()
    families = re.search(r"RestrictAddressFamilies=(.*)", unit)[1].split()
    assert {"AF_NETLINK"} <= set(re.findall(r"\bsocket\((AF_\w+)", trace)) <= set(families)
    permitted = set()
    for negation, name in re.findall(r"SystemCallFilter=(~?)(\S+)", unit):
        calls = expand_system_calls(name)
        permitted = permitted - calls if negation else permitted | calls
    assert set(re.findall(r"(?m)^(?:\[pid +\d+\] )?(\w+)\(", trace)) - permitted == set()


def test_doctor_reads_tables_as_the_daemon_user(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory = Path(name)
        directory.chmod(0o755)
        monkeypatch.setenv("MAIL_CONFIG", name)
        write_postfix_config(directory, virtual_mailbox_domains=f"texthash:{name}/domains")
        (directory / "domains").write_text("virtual.test ok\n")
        (directory / "state").mkdir()
        shutil.chown(directory / "state", "nobody")
        settings = parse_settings("state_dir: state")
        assert check_site_definition(settings).level == "ok"
        (directory / "domains").chmod(0o600)
        assert "Permission denied" in check_site_definition(settings).text
