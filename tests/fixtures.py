import multiprocessing

import keras
import pytest

from safetrain.tracing import xla_rule


@pytest.fixture(autouse=True)
def seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)


@pytest.fixture
def forked_workers():
    """Start worker processes by forking, as Linux does before Python 3.14. A local class can't be pickled."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def long_runs(monkeypatch):
    """Have jit="auto" treat a test's few steps as a run that repays compiling."""
    monkeypatch.setattr(xla_rule, "_COST_OF_COMPILING_AN_OP", 1)
