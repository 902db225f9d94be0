"""Runs a PyTorch model at a wider precision, with no copy of its weights."""
