"""Judges two sets of named tensors, with no model to run. Start at `judge.py`."""
