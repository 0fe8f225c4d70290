import pytest

from nbmilter import errors
from nbmilter.web.console.error_pages import build_error_page


@pytest.mark.parametrize(
    ("error_class", "expected_status"),
    [
        (errors.InvalidInputError, 400),
        (errors.PermissionDeniedError, 403),
        (errors.NotFoundError, 404),
        (errors.ConflictError, 409),
        (errors.UnavailableError, 503),
        (OSError, 503),
    ],
)
def test_error_class_determines_the_status(error_class, expected_status):
    page = build_error_page(error_class("the cause"))
    assert page.status == expected_status
    assert ("cause" in page.detail) == (expected_status < 500)
