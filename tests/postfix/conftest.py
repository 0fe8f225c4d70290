import pytest

from tests.support.basics import require_program


@pytest.fixture(scope="session", autouse=True)
def require_postfix():
    require_program("postfix", root=True)
