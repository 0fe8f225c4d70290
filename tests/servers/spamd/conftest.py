import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def public_directory():
    """A directory that Exim can use after it has dropped its privileges."""
    with tempfile.TemporaryDirectory(prefix="spamd-") as name:
        Path(name).chmod(0o1777)
        yield Path(name)
