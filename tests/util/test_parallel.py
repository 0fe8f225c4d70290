import gc
import os

import pytest

from nbmilter.util.parallel import map_in_order

PATHS = [f"{index}.eml" for index in range(450)]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(gc, "freeze", lambda: None)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("paths", "uses_pool"), [(PATHS, True), (PATHS[:10], False), ([*PATHS, "-"], False)]
)
def test_results_keep_input_order(paths, uses_pool):
    results = list(map_in_order(lambda batch: [(path, os.getpid()) for path in batch], paths))

    assert [path for path, _ in results] == paths
    assert {pid != os.getpid() for _, pid in results} == {uses_pool}
