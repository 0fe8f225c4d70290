import pytest

from nbmilter.auth.principal import Principal
from nbmilter.errors import InvalidInputError, PermissionDeniedError
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.service import TrainingService
from tests.support.mail import make_ham

SALES, OFFICE = "sales@example.org", "Office@Example.org"
SUBMITTERS = [SALES, OFFICE, "sales@sub.example.org", "sales@notexample.org", "root"]
ADMINISTRATOR = Principal.for_administrator("root")
RECIPIENT = Principal.for_recipient(SALES)
DOMAIN_OWNER = Principal(name="panel", domains=frozenset({"example.org"}))


@pytest.fixture
def create_service(store_settings, store):
    return lambda principal: TrainingService(store_settings, store, principal)


@pytest.fixture
def waiting_batches(store):
    """Store a waiting batch of one event for each of SUBMITTERS."""
    for number, submitter in enumerate(SUBMITTERS):
        store.samples.submit_correction(
            make_ham(number), "spam", submitter=submitter, source="dovecot"
        )
    store.validation.mark_events_waiting(
        [event.id for event in store.samples.list_events()], "regression"
    )


@pytest.mark.usefixtures("waiting_batches")
@pytest.mark.parametrize(
    ("principal", "expected"),
    [
        (ADMINISTRATOR, set(SUBMITTERS)),
        (RECIPIENT, {SALES}),
        (Principal.for_recipient(OFFICE.upper()), {OFFICE}),
        (DOMAIN_OWNER, {SALES, OFFICE}),
        (Principal(name="panel", domains=frozenset({"%", "exampl_.org"})), set()),
        (Principal(name="nobody"), set()),
    ],
)
def test_list_and_undo_are_limited_to_principal_scope(create_service, store, principal, expected):
    service = create_service(principal)
    assert {event.submitter for event in service.list_events(scope=None)} == expected
    assert {batch.submitter for batch in service.list_waiting_batches()} == expected
    all_ids = [event.id for event in store.samples.list_events()]
    assert service.undo_events(ids=all_ids) == len(expected)
    assert {event.submitter for event in store.samples.list_events(states=["undone"])} == expected


@pytest.mark.usefixtures("waiting_batches")
def test_accept_and_reject_change_only_the_given_batch(create_service):
    service = create_service(ADMINISTRATOR)
    assert service.accept_batch(SALES, "ham") == 0
    assert service.accept_batch(SALES, "spam") == service.reject_batch(OFFICE, "spam") == 1
    assert service.reject_batch(SALES, "spam") == 0
    states = [event.state for event in reversed(service.list_events())]
    assert states == ["accepted", "undone", "waiting", "waiting", "waiting"]


@pytest.mark.usefixtures("waiting_batches")
def test_site_wide_operations_require_administrator(create_service, store):
    service, totals = create_service(RECIPIENT), store.samples.get_totals()
    for operation in (
        lambda: service.accept_batch(SALES, "spam"),
        lambda: service.forget_samples(submitter=SALES),
        lambda: service.submit_correction(make_ham(99), "spam", source="train"),
        service.count_samples,
        service.get_status,
        service.load_model,
        service.refit_model,
    ):
        with pytest.raises(PermissionDeniedError):
            operation()
    assert store.samples.get_totals() == totals


def test_limited_principal_submits_pending_samples_only_within_scope(create_service, store):
    service = create_service(DOMAIN_OWNER)
    # The duplicate would make the repository commit the first sample.
    samples = [TrainingSample.from_content(make_ham(), "spam", name) for name in SUBMITTERS]
    with pytest.raises(PermissionDeniedError, match=r"as sales@sub\.example\.org"):
        service.submit_samples(iter(samples), source="digest")
    assert store.samples.list_events() == []
    assert service.submit_samples(iter(samples[:1]), source="digest") == {"learned": 1}
    assert service.submit_correction(make_ham(99), "spam", source="digest") == "learned"
    events = [(event.submitter, event.state) for event in service.list_events()]
    assert events == [("panel", "pending"), (SALES, "pending")]


@pytest.mark.usefixtures("waiting_batches")
def test_updates_reject_filter_without_condition(create_service):
    service = create_service(ADMINISTRATOR)
    for operation in (service.undo_events, service.accept_events, service.forget_samples):
        with pytest.raises(InvalidInputError, match="no condition"):
            operation(submitter=None)
    assert len(service.list_waiting_batches()) == len(SUBMITTERS)
