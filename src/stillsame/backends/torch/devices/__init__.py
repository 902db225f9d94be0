"""A second device for a model: a real one where the machine has it, else a simulated GPU."""

from stillsame.backends.torch.devices.moves import there_and_back
from stillsame.backends.torch.devices.runners import second_device

__all__ = ["second_device", "there_and_back"]
