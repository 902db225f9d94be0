"""Turns what the user types on the command line into models and inputs.

`spec` and `target` hold plain data and load no framework; `load` and `inputs` import torch.
"""
