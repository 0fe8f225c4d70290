import json

import pytest

from nbmilter.config.loader import load_settings


@pytest.fixture
def make_settings(tmp_path):
    def load_values(**values):
        (tmp_path / "settings").write_text(json.dumps(values))
        return load_settings(tmp_path / "settings")

    return load_values
