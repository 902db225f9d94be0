import pytest
import torch


def torch_from(version, reason):
    """For a test whose own model or set-up needs it."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}: {reason}")
