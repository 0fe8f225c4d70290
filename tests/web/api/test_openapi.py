"""Requests that schemathesis generates from the OpenAPI document."""

import os
import subprocess
import sys

import pytest

from nbmilter.storage import open_store
from nbmilter.web.api.routes import ROUTES
from tests.support.api import ApiClient
from tests.support.quarantine import make_journal_entry, quarantine_message

_CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)
# Without this value, no generated request would reach a stored message.
_CONFIG = """
[[operations]]
include-path-regex = "^/quarantine/"
parameters = {{"path.id" = "{quarantine_id}"}}
"""
_HOOKS = """
import schemathesis

@schemathesis.serializer("message/rfc822")
def serialize_message(context, value):
    return getattr(value, "data", None) or str(value).encode(errors="replace")
"""


@pytest.mark.parametrize("options", [(), ("--domain", "example.org")], ids=["site", "domain"])
def test_generated_requests_cause_no_server_error(site, receiver, tmp_path, options):
    client = ApiClient.create(site.start(), *options)
    store = open_store(site.settings)
    quarantine_id = quarantine_message(store)
    store.journal.append_entries([make_journal_entry(recipients="sales@example.org")])
    store.close()
    (tmp_path / "schemathesis.toml").write_text(_CONFIG.format(quarantine_id=quarantine_id))
    (tmp_path / "hooks.py").write_text(_HOOKS)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"),
        *("--url", client.base_url, "--header", f"Authorization: Bearer {client.secret}"),
        *("--checks", _CHECKS, "--phases", "fuzzing", "--seed", "1", "--max-examples", "12"),
        *("--generation-database", "none", "--suppress-health-check", "all", "--no-color"),
    ]
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "no_proxy": "127.0.0.1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    # Schemathesis omits the route of the document itself.
    assert f"Tested: {len(ROUTES) - 1}" in process.stdout, process.stdout
