"""`api-key`, and the authentication and scopes of every route."""

import pytest

from nbmilter.enums import ApiScope
from nbmilter.web.api.routes import ROUTES
from tests.support.api import ApiClient

REQUESTS = [(route, route.path.format(id="1")) for route in ROUTES]


def test_secret_is_neither_listed_nor_stored(site):
    (created,) = site.run_json("api-key", "create", "panel", "--domain", "Bücher.example")
    secret = created.pop("key")
    assert created["domains"] == ["xn--bcher-kva.example"] and "status" not in created["scopes"]
    assert site.run_json("api-key", "list") == [created]
    assert "panel" in site.run("api-key", "list").stdout
    for path in site.state_dir.glob("store.sqlite*"):
        assert secret.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["create", "panel"], "already a key named panel"),
        (["create", "a b"], "is not a key name"),
        (["create", "new", "--domain", "erin@example.org"], "write a domain"),
        (["create", "new", "--domain", "*.example.org"], "subdomains"),
        (["create", "new", "--domain", "example.org", "--scope", "status"], "whole site"),
        (["revoke", "new"], "no key named new"),
    ],
)
def test_invalid_command_changes_no_key(site, arguments, expected):
    site.run("api-key", "create", "panel")
    process = site.run("api-key", *arguments, check=False)
    assert process.returncode == 1 and expected in process.stderr
    assert [key["name"] for key in site.run_json("api-key", "list")] == ["panel"]


def test_no_route_works_without_valid_key(shared_site, client):
    assert client.call("GET", "/status")["ready"]
    shared_site.run("api-key", "revoke", client.name)
    for secret in ("", "nbm_unknown", "é", client.secret):
        anonymous = ApiClient(shared_site, secret)
        for method, path in [*((route.method, path) for route, path in REQUESTS), ("PUT", "/x")]:
            assert anonymous.get_error(method, path) == (401, "unauthorized"), path


@pytest.mark.parametrize("scope", ApiScope)
def test_key_reaches_only_routes_of_its_scope(shared_site, scope):
    client = ApiClient.create(shared_site, "--scope", scope)
    for route, path in REQUESTS:
        is_denied = client.send(route.method, path).status_code == 403
        assert is_denied == (route.scope not in (scope, None)), path
