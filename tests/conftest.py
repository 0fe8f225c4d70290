import hypothesis
import pycares
import pytest

from nbmilter.config.root import Settings
from nbmilter.storage import open_store
from tests.support.postgresql import PostgreSQL
from tests.support.receiver import Receiver
from tests.support.site import Site

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# Fixtures, of any test module, that start Postfix, Dovecot, PostgreSQL, a browser or the daemon.
_SLOW_FIXTURES = frozenset(
    {"chromium", "mx", "nodes", "ports", "postgresql", "require_postfix", "scenario", "shared_site"}
)


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_slow(item):
            item.add_marker(pytest.mark.slow)


def _is_slow(item):
    calls_site_start = "site" in item.fixturenames and "start" in item.function.__code__.co_names
    return calls_site_start or not _SLOW_FIXTURES.isdisjoint(item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def forbid_remote_dns():
    """Fail any test that would query the system's resolver from this process or a fork of it."""
    create_channel = pycares.Channel

    def create_loopback_channel(*, servers, **options):
        assert servers, "set checks.resolver to a loopback address, or checks.enabled to false"
        assert all(server.startswith(("127.", "[::1]")) for server in servers), servers
        return create_channel(servers=servers, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pycares, "Channel", create_loopback_channel)
        yield


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def store_settings(request, tmp_path):
    is_shared = request.param == "postgresql"
    url = request.getfixturevalue("postgresql").create_database() if is_shared else None
    return Settings(state_dir=tmp_path / "state", store=url)


@pytest.fixture
def store(store_settings):
    store = open_store(store_settings)
    yield store
    store.close()


@pytest.fixture
def site(tmp_path):
    """Not trained and not started. Its proxy's upstream is the `receiver` fixture."""
    site = Site(tmp_path / "site")
    yield site
    site.stop()
    assert "Traceback" not in site.read_log(), site.read_log()


@pytest.fixture
def receiver(site):
    receiver = Receiver(site.upstream_port)
    yield receiver
    receiver.stop()
