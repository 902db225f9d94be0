"""The decoding steps of the back-end protocol, for PyTorch models and plain functions."""

from stillsame.backends.torch.decoding.decoder import open_decoder

__all__ = ["open_decoder"]
