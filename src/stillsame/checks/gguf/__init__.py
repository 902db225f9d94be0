"""Holds a GGUF file against its source model, or against another file. Start at `judge.py`."""
