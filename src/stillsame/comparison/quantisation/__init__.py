"""Tells what a quantiser explains from faults on top of it."""
