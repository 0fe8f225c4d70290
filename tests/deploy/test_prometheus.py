import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
import yaml

from scripts.references import ROOT
from tests.support.basics import find_free_port, require_program, wait_until
from tests.support.certificates import write_certificate
from tests.support.deployment import start_deployment
from tests.support.mail import make_ham, make_spam

ALERTS = ROOT / "config/prometheus/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "config/grafana/nbmilter.json").read_text())["panels"]


@pytest.mark.slow
def test_alert_rules_pass_their_unit_tests():
    cases = ALERTS.with_suffix(".test.yml")
    subprocess.run([require_program("promtool"), "test", "rules", cases], check=True)
    assert [rule["alert"] for rule in RULES if rule["alert"] not in cases.read_text()] == []


@pytest.fixture
def mx(tmp_path):
    require_program("postfix", root=True)
    write_certificate(tmp_path / "mx.pem", 3)
    with start_deployment(
        "front", tmp_path, trained=True, proxy={"tls_certificate": "mx.pem"}
    ) as mx:
        yield mx


@pytest.fixture
def query(mx, tmp_path):
    def query(expression):
        arguments = urllib.parse.urlencode({"query": expression})
        with urllib.request.urlopen(f"http://{address}/api/v1/query?{arguments}") as response:
            return [float(row["value"][1]) for row in json.load(response)["data"]["result"]]

    def has_scraped():
        with suppress(OSError):
            return query("count_over_time(nbmilter_info[1m]) >= 2")

    config = yaml.safe_load((ROOT / "docker/prometheus.yml").read_text())
    config |= {"global": {"scrape_interval": "300ms"}, "rule_files": [str(ALERTS)]}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{mx.site.http_port}"]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{find_free_port()}"
    command = [
        require_program("prometheus"),
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
    ]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as server:
        try:
            wait_until(has_scraped, "Prometheus", timeout=60)
            yield query
        finally:
            server.terminate()


def test_prometheus_scrapes_the_daemon_and_runs_every_query(mx, query):
    assert (mx.send(make_ham()), mx.send(make_spam())) == (250, 250)
    wait_until(lambda: query("sum(nbmilter_messages_total)") == [2])
    for target in (target for panel in PANELS for target in panel["targets"]):
        expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
        values = query(expression)
        assert values, expression
        assert all(value >= 0 for value in values), expression
    for rule in RULES:
        for name in re.findall(r"\bnbmilter_\w+", rule["expr"]):
            assert query(name), f"{rule['alert']} reads {name}, which is not exported"
    assert [rule["alert"] for rule in RULES if query(rule["expr"])] == [
        "NbmilterCertificateExpiring"
    ]
    metrics = mx.site.http_get("/metrics")
    subprocess.run(
        [require_program("promtool"), "check", "metrics"], input=metrics, text=True, check=True
    )
