"""One daemon for the API's tests. Each test uses its own subjects or domains."""

import pytest

from nbmilter.storage import open_store
from tests.support.api import ApiClient
from tests.support.site import Site


@pytest.fixture(scope="package")
def shared_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("api-site"), limits={"message_size": "2MB"})
    site.train()
    yield site.start()
    site.stop()
    assert "Traceback" not in site.read_log(), site.read_log()


@pytest.fixture
def site_store(shared_site):
    store = open_store(shared_site.settings)
    yield store
    store.close()


@pytest.fixture
def client(shared_site):
    """Has a key for the whole site."""
    return ApiClient.create(shared_site)
