"""What can be checked of the Docker files with no Docker engine."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nbmilter.config.loader import load_settings
from scripts.references import ROOT
from tests.support.basics import find_free_port, require_program
from tests.support.deployment import RawSmtpClient
from tests.support.mail import make_ham
from tests.support.postfix import Postfix, format_smtpd_service

DOCKER = ROOT / "docker"
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
MAIN_CF = (DOCKER / "postfix/main.cf").read_text().splitlines()


def get_address(service):
    return SERVICES[service]["networks"]["default"]["ipv4_address"]


def test_dockerfiles_pass_hadolint():
    hadolint = require_program("hadolint", path=str(Path(sys.executable).parent))
    subprocess.run([hadolint, *DOCKER.rglob("Dockerfile")], check=True)


def test_compose_publishes_only_to_loopback_and_mounts_real_files():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        files = [volume.partition(":")[0] for volume in service["volumes"] if volume[0] == "."]
        assert all((DOCKER / file).exists() for file in files)


def test_postfix_and_nbmilter_addresses_match(site):
    milter = load_settings(DOCKER / "nbmilter.yaml").milter
    assert milter.upstream.host == get_address("postfix")
    assert [str(network) for network in milter.trusted_clients] == [f"{get_address('postfix')}/32"]
    site.config = DOCKER / "nbmilter.yaml"
    output = site.run("postfix-config", "--nbmilter-address", get_address("nbmilter")).stdout
    lines = [line for line in output.splitlines() if line and line[0] != "#"]
    assert lines[0] in MAIN_CF
    master_cf = (DOCKER / "postfix/nbmilter.master.cf").read_text()
    assert [line.replace(" - y - ", " - n - ") for line in lines[1:]] == master_cf.splitlines()


@pytest.mark.slow
def test_postfix_container_is_not_an_open_relay():
    require_program("postfix", root=True)
    relay_rules = [line for line in MAIN_CF if line.startswith(("mynetworks", "smtpd_relay"))]
    port = find_free_port()
    with (
        Postfix("\n".join(relay_rules), format_smtpd_service(port)),
        RawSmtpClient(port, "127.0.0.1") as client,
    ):
        assert client.submit(make_ham()) == 250
        assert client.submit(make_ham(), ["<someone@elsewhere.test>"]) == 554
