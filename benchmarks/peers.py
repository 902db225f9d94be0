"""What other tools say of the same work, each with its default tolerances."""

import pytest_torch
import torch
from torch.utils._pytree import tree_leaves


@torch.no_grad()
def _outputs(model, inputs):
    return [leaf for leaf in tree_leaves(model(**inputs)) if torch.is_tensor(leaf)]


def bits_differ(a, b, inputs):
    return not all(map(torch.equal, _outputs(a, inputs), _outputs(b, inputs)))


def all_close(a, b, inputs):
    try:
        torch.testing.assert_close(_outputs(a, inputs), _outputs(b, inputs))
    except AssertionError:
        return False
    return True


def first_divergence(a, b, inputs):
    first = pytest_torch.localize_divergence(a, b, inputs).first
    return first and first.name


def keeps_contract(model, inputs):
    try:
        pytest_torch.check_inference_contract(model, inputs)
    except AssertionError:
        return False
    return True
