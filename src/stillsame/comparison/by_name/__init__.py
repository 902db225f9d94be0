"""Finds the place of a difference among layers that have the same names on both sides."""
