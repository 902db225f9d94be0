import gc
import os
import sys

import pytest
import torch

# Tests import these two runtimes themselves, and both send telemetry as they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_sessionstart():
    """With every framework imported, collections would take more time than the tests."""
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() or torch.backends.mps.is_available()
    ):
        pytest.skip("no CUDA or MPS device")
