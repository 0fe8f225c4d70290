"""Fixtures that the command tests share."""

import json

import pytest

from nbmilter.storage import open_store
from tests.support.training import (
    train_model,
)


@pytest.fixture
def run_command(site):
    """Assert the exit code, and return the first JSON row, or else stdout and stderr."""

    def run_command(*arguments, exit_code=0, input=None):
        process = site.run(*arguments, input=input, check=False)
        assert process.returncode == exit_code, process.stderr
        if "--json" in arguments:
            return json.loads(process.stdout.splitlines()[0])
        return process.stdout + process.stderr

    return run_command


@pytest.fixture
def trained_store(site):
    store = open_store(site.settings)
    train_model(site.settings, store)
    return store
