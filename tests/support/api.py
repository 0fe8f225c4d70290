"""A client for the JSON API of a running test site."""

import itertools

import requests

_key_numbers = itertools.count()


class ApiClient:
    def __init__(self, site, secret, name=""):
        self.base_url = f"http://127.0.0.1:{site.http_port}/api/v1"
        self.secret = secret
        self.name = name

    @classmethod
    def create(cls, site, *options):
        """Create a key with the `options` of `api-key create`, and return its client."""
        (key,) = site.run_json("api-key", "create", f"key-{next(_key_numbers)}", *options)
        return cls(site, key["key"], key["name"])

    def send(self, method, path, *, data=None, json=None, headers=None, **parameters):
        authorization = {"Authorization": f"Bearer {self.secret}"} if self.secret else {}
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.request(
                method,
                self.base_url + path,
                params=parameters,
                data=data,
                json=json,
                headers=authorization | (headers or {}),
                timeout=60,
            )

    def call(self, method, path, **options):
        """Return the decoded body of a successful reply."""
        response = self.send(method, path, **options)
        assert response.ok, response.text
        return response.json() if response.content else None

    def get_error(self, method, path, **options):
        """Return the status and the error code of a failed reply."""
        response = self.send(method, path, **options)
        assert not response.ok, response.text
        return response.status_code, response.json()["error"]["code"]

    def list_items(self, path, **parameters):
        """Return the items of all pages."""
        items, cursor = [], ""
        while cursor is not None:
            page = self.call("GET", path, cursor=cursor, **parameters)
            assert page["items"] or not (cursor or page["next"]), "a page is empty"
            items += page["items"]
            cursor = page["next"]
        return items
