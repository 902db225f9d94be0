"""Watches what a function or a model draws, seeds and compiles."""
