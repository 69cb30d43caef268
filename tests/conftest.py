import os

os.environ["MPLBACKEND"] = "agg"
os.environ.pop("TENZR_CACHE_DIR", None)

import jax
import pytest

import tenzr_lab as tz
from tests.support.shell import Notebook

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def cache():
    shared = tz.get_cache()
    shared.clear()
    capacity = shared.capacity
    yield shared
    shared.capacity = capacity


@pytest.fixture
def nb():
    """A fresh namespace in a real IPython shell, with the extension loaded and `x = [1, 2, 3, 4]`."""
    notebook = Notebook()
    yield notebook
    notebook.close()


@pytest.fixture(autouse=True)
def patient_sweeps(monkeypatch):
    """A sweep stops when compiling has taken too long, and a busy machine must not decide a test."""
    monkeypatch.setattr("tenzr_lab.workbench.pacing._GRACE", 600.0)
