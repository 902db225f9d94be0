"""MXNet Gluon, 1.6 to 1.9."""

from .blocks import Gluon

__all__ = ["Gluon"]
