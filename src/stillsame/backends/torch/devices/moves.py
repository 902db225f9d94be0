"""Picks the second device, and moves a model there and back."""

from __future__ import annotations

from itertools import chain

import torch
from torch import nn

from stillsame.backends.torch.devices.operations import DEVICE
from stillsame.backends.torch.devices.simulation import Simulation
from stillsame.backends.torch.devices.tags import Tag, Tags
from stillsame.backends.torch.state.device_maps import is_dispatched
from stillsame.backends.torch.state.reachable import everything, named_modules
from stillsame.core.structure import Origin
from stillsame.errors import NotApplicable, NothingToCheck
from stillsame.wording import listing

CPU = torch.device("cpu")
AT_HOME = Tag(origins=(Origin("left", "", None, None, "not yet moved"),))


def home_of(model: object) -> torch.device:
    if not isinstance(model, nn.Module):
        raise NothingToCheck("a plain function cannot be moved; pass the module itself")
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    if is_dispatched(model.modules()):
        raise NothingToCheck("a device_map has placed the model, and such a model must not be moved")
    if len(devices) > 1:
        spread = listing(sorted(map(str, devices)))
        raise NothingToCheck(f"the model is spread over {spread}, and a move would put it all on one")
    home = next(iter(devices), CPU)
    if home.type == "meta":
        raise NotApplicable("the model is on the meta device, so it has no values to move")
    return home


def real_device_for(model: nn.Module) -> torch.device | None:
    """Another device that this machine has and that can hold the model."""
    if home_of(model) != CPU:
        return CPU
    if torch.cuda.is_available():
        return torch.device("cuda")
    dtypes = {tensor.dtype for tensor in chain(model.parameters(), model.buffers())}
    fits_mps = not dtypes & {torch.float64, torch.complex128}
    return torch.device("mps") if fits_mps and torch.backends.mps.is_available() else None


def tags_at_home(model: nn.Module) -> Tags:
    tags = Tags()
    for value in everything([model]):
        if isinstance(value, torch.Tensor):
            tags.set(value, AT_HOME)
    return tags


def there_and_back(model: nn.Module) -> None:
    """Through the model's own `to`, so that overrides run and each tensor gets memory of its own."""
    home, other = home_of(model), real_device_for(model)
    if other is not None:
        model.to(other)
        model.to(home)
        return
    simulation = Simulation(tags_at_home(model))
    with simulation.active(named_modules(model)):
        model.to(DEVICE)
        simulation.returning = True
        model.to(home)
