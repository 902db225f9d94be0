"""Turns targets, as the command and the library take them, into models and inputs.

`spec` and `target` hold plain data and load no framework; `load` and `inputs` import torch.
"""
