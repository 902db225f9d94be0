"""PyTorch, from 1.4 on."""

from .modules import Torch

__all__ = ["Torch"]
