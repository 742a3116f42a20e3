import os
from pathlib import Path

import pytest
import torch
from support import simulated_cuda


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data_dir():
    """Third-party data that the project may not ship."""
    if not os.environ.get("PFT3A_DATA"):
        pytest.skip("PFT3A_DATA does not name a directory of real data")
    return Path(os.environ["PFT3A_DATA"])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    """On one thread, `run_single_threaded` has nothing to undo."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def _select_device(name, monkeypatch):
    if name == "simulated":
        simulated_cuda.install(monkeypatch)
    return torch.device("cuda" if name == "cuda" else "cpu")


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def execution_device(request, monkeypatch):
    """A device for each way that a step runs: eagerly, and from graphs."""
    return _select_device(request.param, monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, monkeypatch):
    return _select_device(request.param, monkeypatch)
